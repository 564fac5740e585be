//! What a host, or somebody in between, could show a verifier in place of the truth.

use std::fs;
use std::net::{SocketAddr, TcpListener};

use rekindle_attest::remote::{self, Prover};
use rekindle_attest::{Challenge, Evidence, PermitStatus};
use rekindle_e2e::attested::{QUICK, Web, write_policy};
use rekindle_e2e::{Cmd, Output};
use rekindle_format::Digest;

use crate::Fixture;
use crate::site::{Site, attester_of, await_state};

/// An attester of the test's own.
enum Liar {
    Replays(Box<Evidence>),
    Relays(SocketAddr),
}

impl Prover for Liar {
    fn prove(&self, challenge: Challenge) -> Result<Evidence, String> {
        Ok(match self {
            Self::Replays(evidence) => (**evidence).clone(),
            Self::Relays(to) => remote::challenge(*to, challenge.host_pcrs).unwrap().0,
        })
    }

    fn permit(&self, _: String) -> Result<(), String> {
        Err("it takes no permits".into())
    }

    fn permits(&self) -> Vec<PermitStatus> {
        Vec::new()
    }
}

/// The verifier's verdict on the VM, the evidence, and its nonce.
fn save(site: &Site, web: &Web, name: &str) -> (Output, Evidence, String) {
    let (folder, read) = (site.host.path(name), |file| fs::read(site.host.path(name).join(file)));
    let verdict = site.attest(web).flag("--save", &folder).run();
    let nonce = String::from_utf8(read("vm.nonce").expect(&verdict.stderr)).unwrap();
    (verdict, Evidence::decode(&read("evidence").unwrap()).unwrap(), nonce.trim().to_owned())
}

pub fn false_evidence_is_refused(Fixture(lab): &Fixture) {
    let site = Site::new(lab);
    let sound = site.launch(QUICK, 1, &[]);
    await_state(&sound, "conforming");
    sound.vm.set_state("Paused").done();
    let (verdict, good, nonce) = save(&site, &sound, "good");
    verdict.exits(0);
    the_tools_agree(&site);

    let other = site.launch(QUICK, 2, &["--cmdline", "console=ttyS0 init=/bin/sh"]);
    await_state(&other, "violated");
    other.vm.set_state("Paused").done();
    let (verdict, bad, _) = save(&site, &other, "bad");
    verdict.refuses(4, &["command line", "init=/bin/sh"]);

    for liar in
        [Liar::Replays(good.clone().into()), Liar::Relays(attester_of(&sound).parse().unwrap())]
    {
        let address = remote::serve(TcpListener::bind("127.0.0.1:0").unwrap(), liar).unwrap();
        site.verifier().arg(address.to_string()).run().refuses(4, &["replayed or relayed"]);
    }

    let check = |change: &dyn Fn(&mut Evidence)| {
        let (mut evidence, file) = (good.clone(), site.host.path("changed"));
        change(&mut evidence);
        fs::write(&file, evidence.encode()).unwrap();
        site.verifier().flag("--evidence", file).flag("--nonce", &nonce).run()
    };
    check(&|_| {}).exits(0);
    check(&|it| it.host = bad.host.clone()).refuses(4, &["another VM's TPM"]);
    check(&|it| it.vm.event_log.clone_from(&bad.vm.event_log)).refuses(4, &["edited"]);
    check(&|it| it.vm.measurements.truncate(it.vm.measurements.len() - 32)).refuses(4, &["edited"]);
    check(&|it| it.vm.measurements[40] ^= 1).refuses(4, &["edited"]);
    check(&|it| it.vm.files.extend([0xff; 32])).refuses(4, &["list of files"]);
    check(&|it| it.vm.quote.message[50] ^= 1).refuses(4, &["signature of the VM's quote"]);
    check(&|it| _ = it.host.pcrs.insert(7, Digest::ZERO_BLOCK)).refuses(4, &["PCRs do not match"]);

    let (identity, zeros) = (&site.identity, "00".repeat(32));
    for (more, cause) in [
        (format!("{identity}pcrs.1 = '{}'", "33".repeat(32)), "the host's PCR 1 is"),
        (format!("host.keys = ['{zeros}']"), "is not in the policy"),
        (format!("min_version = 2\n{identity}"), "below the policy's 2"),
        (format!("run.digests = ['{zeros}']\n{identity}"), "other [run] rules"),
    ] {
        let attest = site.host.rekindle("attest").arg(attester_of(&sound));
        attest
            .flag("--policy", write_policy(&site.host, "other", &more))
            .run()
            .refuses(4, &[cause]);
    }
}

fn the_tools_agree(site: &Site) {
    let folder = site.host.path("good");
    for who in ["vm", "host"] {
        let check = |nonce: &str| {
            let check = Cmd::new("tpm2_checkquote").current_dir(&folder).flag("-q", nonce.trim());
            let check = check.flag("-u", format!("{who}.pem")).flag("-m", format!("{who}.message"));
            check.flag("-s", format!("{who}.signature")).run()
        };
        check(&fs::read_to_string(folder.join(format!("{who}.nonce"))).unwrap()).exits(0);
        check(&"00".repeat(32)).exits(1);
    }
    let read = Cmd::new("tpm2_eventlog").arg(folder.join("event-log")).ok();
    let log =
        rekindle_attest::EventLog::decode(&fs::read(folder.join("event-log")).unwrap()).unwrap();
    for pcr in [9, 14] {
        assert!(read.stdout.contains(&format!("0x{}", log.replay(pcr))), "{read}");
    }
    for word in ["release ", "kernel ", "initrd ", "cmdline "] {
        assert!(read.stdout.contains(word) && read.stderr.is_empty(), "{read}");
    }
}
