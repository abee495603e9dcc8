//! Sorts the tagging API's ARNs by how they are confirmed.

#[derive(Debug, PartialEq)]
pub enum TaggedArn<'a> {
    /// A balancer or a target group, by the ID that its Describe call reports.
    LoadBalancing(&'a str),
    /// EC2 lists it by tag, or it goes with its parent.
    Covered,
    Unknown,
}

pub fn candidate(arn: &str) -> TaggedArn<'_> {
    let ["arn", _partition, service, _region, _account, resource] = arn.splitn(6, ':').collect::<Vec<_>>()[..] else {
        return TaggedArn::Unknown;
    };
    match (service, &resource.split('/').collect::<Vec<_>>()[..]) {
        ("elasticloadbalancing", ["loadbalancer", classic]) => TaggedArn::LoadBalancing(classic),
        ("elasticloadbalancing", ["loadbalancer", "app" | "net" | "gwy", _, _] | ["targetgroup", _, _]) => {
            TaggedArn::LoadBalancing(arn)
        }
        ("elasticloadbalancing", ["listener" | "listener-rule", ..])
        | ("ec2", ["security-group" | "security-group-rule" | "network-interface" | "volume" | "instance", _]) => {
            TaggedArn::Covered
        }
        _ => TaggedArn::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ELB: &str = "arn:aws-us-gov:elasticloadbalancing:us-gov-west-1:123456789012";

    #[test]
    fn only_a_classic_balancer_goes_by_its_name() {
        for path in ["loadbalancer/app/a/1", "loadbalancer/net/a/1", "loadbalancer/gwy/a/1", "targetgroup/a/1"] {
            let arn = format!("{ELB}:{path}");
            assert_eq!(candidate(&arn), TaggedArn::LoadBalancing(&arn));
        }
        assert_eq!(candidate(&format!("{ELB}:loadbalancer/net")), TaggedArn::LoadBalancing("net"));
    }

    #[test]
    fn listeners_and_ec2_resources_need_no_look_up() {
        assert_eq!(candidate(&format!("{ELB}:listener/app/a/1/2")), TaggedArn::Covered);
        assert_eq!(candidate("arn:aws:ec2:eu-west-1:123456789012:security-group/sg-1"), TaggedArn::Covered);
    }

    #[test]
    fn anything_else_is_unknown() {
        let future = format!("{ELB}:loadbalancer/new/a/1");
        for arn in ["", "nonsense", "arn:aws", "arn:aws:s3:::bucket", "arn:aws:ec2:r:1:snapshot/snap-1", &future] {
            assert_eq!(candidate(arn), TaggedArn::Unknown, "{arn}");
        }
    }
}
