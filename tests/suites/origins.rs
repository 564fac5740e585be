//! Real origins on loopback: nginx, Docker's registry, SeaweedFS and ours, sound and behind faults.

mod origins {
    mod aws_profiles;
    mod credentials;
    mod faults;
    mod life_cycle;
    mod links;
    mod logins;
    mod mirrors;
    mod mock;
    mod ranges;
    mod servers;
    mod site;
    mod socks;
    mod writers;
}
