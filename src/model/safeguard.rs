//! The kinds of deletion that are refused although nobody named their object.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Safeguard {
    CrdsInUse,
    NamespacesWithData,
    BoundVolumes,
    OwnersOfInfrastructure,
    // Holdfast's own objects. The chart guards them, with a ValidatingAdmissionPolicy.
    Holdfast,
}
