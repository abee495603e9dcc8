//! A label selector that refuses unknown keys: a mistyped one would otherwise select everything.

use std::collections::BTreeSet;
use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use kube::core::{Expression, SelectorExt};
use serde::Deserialize;

use crate::model::Labels;
use crate::model::syntax::{is_label_key, is_label_value};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "Written")]
pub struct Selector(#[cfg_attr(test, schemars(with = "Written"))] kube::core::Selector);

impl Selector {
    pub fn selects_all(&self) -> bool {
        self.0.selects_all()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.matches(labels)
    }

    /// Whether it selects all that `other` does, going by one requirement at a time.
    pub fn includes(&self, other: &Self) -> bool {
        use Expression::{DoesNotExist, Exists, In, NotIn};
        let implies = |given: &Expression, needed: &Expression| match (given, needed) {
            (In(a, few), In(b, many)) | (NotIn(a, many), NotIn(b, few)) => a == b && few.is_subset(many),
            (In(a, wanted), NotIn(b, shunned)) => a == b && wanted.is_disjoint(shunned),
            (In(a, _), Exists(b)) | (DoesNotExist(a), NotIn(b, _)) => a == b,
            _ => given == needed,
        };
        self.0.clone().into_iter().all(|needed| other.0.clone().into_iter().any(|given| implies(&given, &needed)))
    }

    pub fn requirements(&self) -> Vec<LabelSelectorRequirement> {
        LabelSelector::from(self.0.clone()).match_expressions.unwrap_or_default()
    }
}

/// The form that a `labelSelector` query takes.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[cfg_attr(test, schemars(inline))]
struct Written {
    #[cfg_attr(test, schemars(with = "super::schema::Labels"))]
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, schemars(extend(
    "if" = {"properties": {"operator": {"enum": ["In", "NotIn"]}}},
    "then" = {"required": ["values"], "properties": {"values": {"minItems": 1}}},
    "else" = {"properties": {"values": {"maxItems": 0}}},
)))]
struct Requirement {
    #[cfg_attr(test, schemars(with = "super::schema::LabelKey"))]
    key: String,
    operator: Operator,
    #[serde(default)]
    #[cfg_attr(test, schemars(with = "Vec<super::schema::LabelValue>"))]
    values: BTreeSet<String>,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl TryFrom<Written> for Selector {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let equalities = written.match_labels.into_iter().map(|(key, value)| Requirement {
            key,
            operator: Operator::In,
            values: [value].into(),
        });
        let expressions = equalities.chain(written.match_expressions).map(Requirement::check);
        expressions.collect::<Result<_, _>>().map(Self)
    }
}

impl Requirement {
    fn check(self) -> Result<Expression, String> {
        let Self { key, operator, values } = self;
        if !is_label_key(&key) {
            return Err(format!("{key:?} is not a label key"));
        }
        if let Some(value) = values.iter().find(|value| !is_label_value(value)) {
            return Err(format!("{value:?} is not a label value"));
        }
        match (operator, values.is_empty()) {
            (Operator::In, false) => Ok(Expression::In(key, values)),
            (Operator::NotIn, false) => Ok(Expression::NotIn(key, values)),
            (Operator::Exists, true) => Ok(Expression::Exists(key)),
            (Operator::DoesNotExist, true) => Ok(Expression::DoesNotExist(key)),
            (operator, true) => Err(format!("operator {operator:?} on {key:?} needs values")),
            (operator, false) => Err(format!("operator {operator:?} on {key:?} takes no values")),
        }
    }
}
