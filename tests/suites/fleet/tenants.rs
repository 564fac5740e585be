//! What keeps tenants and clients apart: trust domains, and granted sockets.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rekindle_disk::protocol::{Control, OpenRequest, Purpose, client};
use rekindle_e2e::blk::{Client, IoError};
use rekindle_e2e::fleet::Host;
use rekindle_e2e::{Cmd, MIB, Release, binary, copy_program, wait_until};

use crate::{LIMIT, NO_HEALER, host, publish, whole};

/// A second tenant signs a tree of the digests of `source`, and has none of its blocks.
fn publish_without_blocks(host: &Host, source: &Path, name: &str) {
    let (world, repo) = (&host.world, host.world.path("rival"));
    world.rekindle("keygen").arg("rival.key").ok();
    let publish = world.rekindle("publish").arg(source).flag("--name", name);
    publish.flag("--key", "rival.key").flag("--repo", &repo).ok();
    let release = Release::open(&repo, name, 1);
    let mut pack = fs::read(&release.packs()[0]).unwrap();
    for frame in (0..MIB / 4096).filter_map(|block| release.frame(block)) {
        pack[frame.range.start as usize..frame.range.end as usize].fill(0);
    }
    fs::write(&release.packs()[0], pack).unwrap();
}

#[test]
fn a_release_cannot_draw_a_block_from_another_domain() {
    let (mut host, secret) = host(MIB, "");
    publish_without_blocks(&host, &secret, "thief");
    let tenants = |acme_keys| {
        let acme = format!("[domains.acme]\ntrust = [{acme_keys}]\norigins = ['repo', 'rival']\n");
        acme + "[domains.rival]\ntrust = ['rival.key.pub']\norigins = ['rival']\n"
    };
    host.configure(&tenants("'key.pub'"));
    host.rekindle("heal").args(["web", "--domain", "acme"]).ok();
    let (mut thief, _blk) = host.attach("blk", "thief", &["--domain", "rival"]);
    assert_eq!(thief.read(0, 4096), Err(IoError));
    host.rekindle("heal").args(["thief", "--domain", "rival"]).run().refuses(1, &["cannot be had"]);

    // Within one domain the same release gets every block, so it is the domain that stopped it.
    host.configure(&tenants("'key.pub', 'rival.key.pub'"));
    let healed = host
        .rekindle("heal")
        .args(["thief", "--domain", "acme", "--disk", "copy", "--json"])
        .ok()
        .json();
    assert_eq!((&healed["copied_blocks"], &healed["fetched_blocks"]), (&256.into(), &0.into()));
}

#[test]
fn a_disk_file_that_passes_to_another_tenant_brings_no_block_along() {
    let (mut host, secret) = host(MIB, "");
    publish_without_blocks(&host, &secret, "thief");
    host.configure("[domains.rival]\ntrust = ['rival.key.pub']\norigins = ['rival']\n");
    host.rekindle("heal").args(["web", "--disk", "disk"]).ok();
    let theft = host.rekindle("heal").args(["thief", "--domain", "rival", "--disk", "disk"]);
    theft.run().refuses(1, &["cannot be had"]);
    assert!(fs::read(host.world.path("disk")).unwrap().iter().all(|byte| *byte == 0));
}

#[test]
fn two_keys_are_two_domains_unless_they_are_grouped() {
    let (host, secret) = host(MIB, "");
    publish_without_blocks(&host, &secret, "thief");
    let heal = |image, origin| {
        host.world.host("heal", image, origin).flag("--trust", "rival.key.pub").run()
    };
    heal("web", "repo").exits(0);
    heal("thief", "rival").refuses(1, &["cannot be had"]);
}

#[test]
fn domains_have_their_own_names_origins_and_floors() {
    let (mut host, ours) = host(MIB, "");
    let (world, theirs) = (&host.world, host.world.path("theirs"));
    fs::write(&theirs, [5; 4096]).unwrap();
    world.rekindle("keygen").arg("rival.key").ok();
    let publish = world.rekindle("publish").arg(&theirs).args([
        "--name",
        "web",
        "--version",
        "9",
        "--min-version",
        "9",
    ]);
    publish.flag("--key", "rival.key").flag("--repo", "rival").ok();
    host.configure("[domains.rival]\ntrust = ['rival.key.pub']\norigins = ['rival']\n");

    let (mut rival, _blk) = host.attach("rival.sock", "web", &["--domain", "rival"]);
    assert_eq!(rival.read(0, 4096), Ok(vec![5; 4096]));
    assert_eq!(host.proxy.traffic().requests, 0);
    let (mut own, _blk) = host.attach("own.sock", "web", NO_HEALER);
    assert!(own.read(0, MIB as usize) == Ok(fs::read(ours).unwrap()));

    let check = |flags: &[&str]| host.rekindle("check").args(flags).run();
    check(&["web:1", "--domain", "rival", "--origin", "repo"])
        .refuses(4, &["not signed by a trusted key"]);
    check(&["web", "--domain", "nobody"]).refuses(4, &["no trust domain \"nobody\""]);
}

#[test]
fn a_granted_socket_serves_its_images_to_its_user_and_nothing_else() {
    let (mut host, source) = host(MIB, "");
    publish(&host, "private", MIB, 2);
    // A jail, with its own copy of the binary and a configuration that only names the socket.
    let (jail, open) = (host.world.path("jail"), fs::Permissions::from_mode(0o777));
    fs::create_dir(&jail).unwrap();
    for folder in [host.world.scratch.root(), &jail] {
        fs::set_permissions(folder, open.clone()).unwrap();
    }
    copy_program(&binary("rekindle"), &jail.join("rekindle"));
    fs::write(jail.join("config"), "socket = 'granted'").unwrap();
    host.rekindle("grant")
        .args(["web", "--uid", "4242"])
        .flag("--socket", jail.join("granted"))
        .ok();
    let jailed = |uid: &str, arguments: &[&str]| {
        let user = Cmd::new("setpriv").args(["--reuid", uid, "--regid", uid, "--clear-groups"]);
        Cmd::new(jail.join("rekindle"))
            .args(arguments)
            .flag("--config", jail.join("config"))
            .under(user)
            .current_dir(&jail)
    };

    let refused: [(&[&str], &str); 6] = [
        (&["check", "private"], "not granted that image"),
        (&["heal", "web", "--disk", "../web.img"], "the daemon chooses the disk file"),
        (&["heal", "web", "--origin", "../repo"], "the daemon chooses the disk file"),
        (&["status"], "only opens the images"),
        (&["remove", "web"], "only opens the images"),
        (&["grant", "private", "--socket", "more"], "only opens the images"),
    ];
    for (arguments, why) in refused {
        jailed("4242", arguments).run().refuses(4, &[why]);
    }
    jailed("4343", &["check", "web"]).run().refuses(4, &["does not serve this user"]);

    let mut blk = jailed("4242", &["blk", "web", "--socket", "blk"]).args(NO_HEALER).spawn();
    blk.wait_for_line("listening on ");
    host.kill_daemon();
    assert!(
        Client::connect(&jail.join("blk"), true).read(0, MIB as usize)
            == Ok(fs::read(source).unwrap())
    );

    fs::remove_file(jail.join("granted")).unwrap();
    wait_until("the grant ends", LIMIT, || host.status()["grants"][0].is_null());
}

#[test]
fn a_granted_client_neither_empties_the_cache_nor_pins_what_it_has_no_overlay_on() {
    let (host, source) = host(MIB, "");
    publish(&host, "private", MIB, 2);
    host.rekindle("heal").arg("private").ok();
    host.rekindle("grant").args(["web", "--socket", "granted"]).ok();
    let file = fs::File::options().read(true).write(true).open(&source).unwrap();
    let call = |request| {
        let socket = host.world.path("granted");
        client::call_with(&socket, &request, Some(&file), LIMIT).map(|(answer, _)| answer)
    };
    assert!(matches!(call(Control::MakeRoom { bytes: u64::MAX }), Ok(Control::Freed { bytes: 0 })));
    assert_eq!(whole(&host), ["private:1"]);

    let release = OpenRequest::new("web:1".parse().unwrap(), Purpose::Continue);
    let refusal = call(Control::KeepOverlay { release, path: source.clone() }).unwrap_err();
    assert!(refusal.message.contains("no overlay"), "{refusal}");
}
