//! Quota expiry and the reconcilers' runtime, against stand-ins for Gardener's aggregated API.

mod expiry;
mod garden;
mod leadership;
mod other_cluster;
mod refusals;
mod rollout;
mod slips;
