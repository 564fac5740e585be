//! `serve` and its clients over TLS.

use rekindle_e2e::{Server, World, image};

use super::publish;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
const ISSUED: &str = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";

/// Writes `NAME.crt` and `NAME.key`. Unless `options` name an issuer, it signs itself.
fn certify(world: &World, name: &str, address: &str, options: &str) {
    let arguments = format!(
        "req -x509 {NEW_KEY} -subj /CN={name} -addext subjectAltName=IP:{address} \
         -out {name}.crt -keyout {name}.key {options}"
    );
    world.command("openssl").args(arguments.split_whitespace()).ok();
}

fn serve(world: &World, name: &str) -> Server {
    let serve = world.serve_command().flag("--tls-cert", format!("{name}.crt"));
    Server::start(serve.flag("--tls-key", format!("{name}.key")))
}

#[test]
fn a_certificate_is_believed_through_its_authority_the_system_or_itself() {
    let mut world = World::new();
    let (_, source) = publish(&world, 1);
    certify(&world, "ca", "127.0.0.9", "");
    certify(&world, "leaf", "127.0.0.1", ISSUED);
    certify(&world, "own", "127.0.0.1", "");
    for (shown, given) in [("leaf", Some("ca.crt")), ("leaf", None), ("own", Some("own.crt"))] {
        let server = serve(&world, shown);
        assert!(server.url.starts_with("https://"));
        let host = format!("{shown}-{}", given.is_some());
        world.state = world.path(&format!("{host}.state"));
        let heal = world.host("heal", "os", &server.url).flag("--disk", &host);
        match given {
            Some(given) => heal.flag("--ca-cert", given).ok(),
            None => heal.env("SSL_CERT_FILE", "ca.crt").ok(),
        };
        image::assert_same(&source, &world.path(&host));
    }
}

#[test]
fn any_other_certificate_is_refused() {
    let world = World::new();
    publish(&world, 1);
    certify(&world, "ca", "127.0.0.9", "");
    certify(&world, "leaf", "127.0.0.1", ISSUED);
    certify(&world, "own", "127.0.0.1", "");
    certify(&world, "old", "127.0.0.1", "");
    world
        .command("openssl")
        .args("x509 -in old.crt -key old.key -days -1 -out old.crt".split(' '))
        .ok();
    for (shown, given, words) in [
        ("leaf", "own.crt", "not trusted"),
        ("own", "ca.crt", "not trusted"),
        ("ca", "ca.crt", "not valid for name"),
        ("old", "old.crt", "xpired"),
        ("own", "key.pub", "no valid certificate"),
    ] {
        let server = serve(&world, shown);
        world.host("heal", "os", &server.url).flag("--ca-cert", given).run().refuses(1, &[words]);
    }
    let plain = world.serve();
    let heal = world.host("heal", "os", plain.url.replace("http", "https"));
    heal.run().refuses(1, &["does not speak TLS"]);

    let mismatched = world.serve_command().args(["--tls-cert", "own.crt", "--tls-key", "ca.key"]);
    mismatched.run().refuses(1, &["ca.key", "own.crt"]);
}

#[test]
fn an_authority_is_taken_in_each_form_that_curl_takes() {
    let mut world = World::new();
    publish(&world, 1);
    certify(&world, "ca", "127.0.0.9", "");
    certify(&world, "leaf", "127.0.0.1", ISSUED);
    let forms = r#"
        openssl x509 -in ca.crt -outform DER -out der
        openssl x509 -in ca.crt -text | cat ca.key - >with-text
        openssl x509 -in ca.crt -addtrust serverAuth -setalias ours -out trusted
        openssl x509 -in ca.crt -addreject serverAuth -out rejected
        openssl x509 -in ca.crt -addtrust emailProtection -out for-mail
        sed 's/ CERT/ X509 CERT/' ca.crt >older
        (printf '\357\273\277'; sed 's/$/ \r/' ca.crt) >windows
        mkdir folder; cp ca.crt key.pub folder; openssl rehash folder"#;
    world.command("sh").flag("-ec", forms).ok();
    let server = serve(&world, "leaf");
    for form in ["der", "with-text", "trusted", "older", "windows", "folder", "leaf.crt"] {
        world.state = world.path(&format!("{form}.state"));
        world.host("heal", "os", &server.url).flag("--ca-cert", form).ok();
    }
    world.state = world.path("other.state");
    let heal = || world.host("heal", "os", &server.url);
    for form in ["rejected", "for-mail"] {
        heal().flag("--ca-cert", form).run().refuses(1, &[form, "trusted for servers"]);
    }
    heal().env("CURL_CA_BUNDLE", "ca.crt").ok();
}
