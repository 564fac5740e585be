//! Encrypted releases, with identities that the `age` tool has made.

#[path = "encryption/fixture.rs"]
mod fixture;
#[path = "encryption/guests.rs"]
mod guests;
#[path = "encryption/keys.rs"]
mod keys;
#[path = "encryption/secrecy.rs"]
mod secrecy;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] =
    cases![guests::an_image_boots_heals_updates_and_recovers, guests::a_snapshot_resumes,];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    secrecy::the_origin_has_neither_content_nor_digests,
    secrecy::an_update_shares_and_a_removed_recipient_cannot_read_it,
    secrecy::forgetting_the_flag_leaks_nothing,
    secrecy::no_plaintext_passes_through_the_repository,
    secrecy::a_plain_base_is_shared_only_when_it_is_named,
    secrecy::a_domain_without_the_key_gets_nothing,
    keys::no_key_or_a_wrong_one_is_refused_before_anything_is_written,
    keys::malformed_keys_are_refused_and_never_shown,
    keys::a_changed_byte_is_damage_like_any_other,
    keys::a_repository_and_a_cache_are_tended_without_the_key,
];

fn main() -> ExitCode {
    suite::run(WITH_KVM, WITHOUT_KVM)
}
