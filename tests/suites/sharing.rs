//! A release costs what changed: in the repository, on the link and on the host.

#[path = "sharing/booting.rs"]
mod booting;
#[path = "sharing/fixture.rs"]
mod fixture;
#[path = "sharing/host.rs"]
mod host;
#[path = "sharing/publishing.rs"]
mod publishing;
#[path = "sharing/stored.rs"]
mod stored;
#[path = "sharing/tending.rs"]
mod tending;

use std::process::ExitCode;

use fixture::Fixture;
use rekindle_e2e::cases;
use rekindle_e2e::suite::{self, Case};

const WITH_KVM: &[Case<Fixture>] =
    cases![booting::guests_boot_though_their_bases_were_deleted_and_pruned];

const WITHOUT_KVM: &[Case<Fixture>] = cases![
    publishing::a_long_history_keeps_few_packs_and_no_chain,
    publishing::a_change_costs_little_in_place_shifted_or_under_another_name,
    publishing::a_file_that_is_added_moves_few_others,
    publishing::a_base_must_be_trusted_and_an_implied_one_is_just_not_used,
    publishing::a_damaged_pack_is_not_handed_down,
    publishing::labels_and_what_is_shared_are_shown,
    publishing::a_profile_keeps_its_blocks_together,
    tending::a_prune_that_is_killed_or_runs_beside_publishers_loses_nothing,
    tending::a_repository_can_be_emptied_and_its_names_used_again,
    tending::what_is_in_use_is_not_deleted,
    tending::a_mirror_of_one_name_brings_the_packs_that_it_shares,
    host::any_history_of_updates_and_removals_loses_no_block,
    host::a_running_guest_keeps_what_it_borrows_when_its_lender_is_evicted,
    host::damage_to_a_lender_or_a_map_is_repaired,
    host::a_missing_short_or_wrong_pack_gives_no_wrong_byte,
    host::a_lost_delta_costs_only_the_leaves,
    host::a_host_that_skipped_releases_still_fetches_little,
    host::removing_newer_releases_makes_none_fetch_again,
    host::a_public_domain_lends_to_all_and_no_other_does,
    host::a_granted_client_is_handed_no_other_image,
    host::a_channel_is_followed_among_more_than_the_daemon_polls,
    host::scattered_damage_takes_few_requests_to_a_far_origin,
    stored::format_1_opens_whole_and_serves_as_a_base,
    stored::format_2_opens_whole,
];

fn main() -> ExitCode {
    suite::run(WITH_KVM, WITHOUT_KVM)
}
