//! What attestation costs: the same release, with a TPM and a policy and without.

use std::fs;
use std::time::{Duration, Instant};

use rekindle_e2e::attested::{self, WHOLE, Web, write_policy};
use rekindle_e2e::lab::{self, Lab};
use rekindle_e2e::{guest, network};
use serde_json::{Value, json};

use crate::fixtures;
use crate::measure::{Samples, in_turns, long_rounds, time};
use crate::table::{Goal, Table};

/// Makes this program measure in that lab, where KVM works, and print the figures.
const LAB_VARIABLE: &str = "REKINDLE_ATTEST_LAB";
/// May name another release's `rekindle-witness`, whose boot is then timed too.
const PEER_VARIABLE: &str = "REKINDLE_PEER_WITNESS";
const PEER: &str = "peer";
/// Many short turns, so that the machine's drift falls on both sides alike.
const TURNS: usize = 61;
const TURN: Duration = Duration::from_millis(500);
const WARM_UP: Duration = Duration::from_secs(5);

pub fn run() -> Table {
    if let Some(folder) = std::env::var_os(LAB_VARIABLE) {
        println!("{}", measure(&Lab(folder.into())));
        std::process::exit(0);
    }
    let scratch = fixtures::world();
    let lab = Lab(scratch.path("lab"));
    fs::create_dir(&lab.0).unwrap();
    attested::prepare(&lab, &[], &guest::file("witness"));
    if let Some(witness) = std::env::var_os(PEER_VARIABLE) {
        fs::create_dir(lab.path(PEER)).unwrap();
        attested::prepare(&Lab(lab.path(PEER)), &[], witness.as_ref());
    }
    let (figures, is_emulated) = lab::with_kvm(&lab, LAB_VARIABLE, "attest");
    let [plain_boot, boot, peer_boot, plain_rate, rate] =
        serde_json::from_value::<[Vec<f64>; 5]>(figures).unwrap().map(Samples);

    let mut table = Table::default();
    let label = if is_emulated { ", under emulation" } else { "" };
    table.compare(
        &format!("Throughput of an attested nginx{label}"),
        &rate,
        ("no TPM", &plain_rate),
        |rate| format!("{rate:.0} requests/s"),
        Goal::AtLeast(0.97),
    );
    table.report(
        &format!("Start to its first page{label}"),
        format!("{}, {:.2}×", boot.show(time), boot.median() / plain_boot.median()),
        format!("{} with no TPM; WELES 1.45×, or 5.2× with its counter", plain_boot.show(time)),
    );
    if lab.path(PEER).exists() {
        let case = format!("The same, beside another witness{label}");
        table.compare(&case, &boot, ("that one", &peer_boot), time, Goal::AtMost(1.1));
    }
    table
}

fn rate(web: &Web, period: Duration) -> f64 {
    web.vm.set_state("Resumed").done();
    web.fetch_page();
    let began = Instant::now();
    let mut pages = 0.0;
    while began.elapsed() < period {
        web.fetch_page();
        pages += 1.0;
    }
    let rate = pages / began.elapsed().as_secs_f64();
    web.vm.set_state("Paused").done();
    rate
}

/// One VM runs at a time, so whatever the attested one does in the background counts against it.
fn measure(lab: &Lab) -> Value {
    network::isolate_network();
    let peer = Some(Lab(lab.path(PEER))).filter(|peer| peer.0.exists());
    let hosts = Vec::from_iter([lab].into_iter().chain(&peer).map(Lab::world));
    for host in &hosts {
        host.host("heal", WHOLE, &host.repo).limit(crate::measure::TIME_LIMIT).ok();
    }
    let mut vms = [None, None];
    let mut number = 0;
    let [plain_boot, boot, peer_boot] = in_turns(long_rounds(), |side| {
        let Some(host) = hosts.get(side / 2) else { return 0.0 };
        let policy = write_policy(host, "policy", "");
        vms.get_mut(side).map(Option::take);
        number += 1;
        let began = Instant::now();
        let mut web = Web::launch(host, WHOLE, number, |run| match side {
            0 => run,
            _ => run.flag("--policy", &policy).flag("--on-violation", "stop"),
        });
        web.await_port(80);
        web.fetch_page();
        let took = began.elapsed().as_secs_f64();
        if let Some(kept) = vms.get_mut(side) {
            web.await_port(22);
            rate(&web, WARM_UP);
            *kept = Some(web);
        }
        took
    });
    let vms = vms.map(Option::unwrap);
    for web in &vms {
        rate(web, 2 * WARM_UP);
    }
    let [plain_rate, rate] = in_turns(TURNS, |which| rate(&vms[which], TURN));
    assert_eq!(vms[1].vm.api.get("/rekindle/attestation")["state"], "conforming");
    json!([plain_boot.0, boot.0, peer_boot.0, plain_rate.0, rate.0])
}
