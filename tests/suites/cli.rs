//! The `rekindle` command, as a publisher and an operator use it. No guest is needed.

mod cli {
    mod bad_input;
    mod hosts;
    mod output;
    mod peers;
    mod publishers;
    mod tls;
    mod trust;

    use std::path::PathBuf;

    use rekindle_e2e::{Cmd, MIB, Release, World, image};

    const SIZE: u64 = 3 * MIB + 1234;

    /// Publishes an image made from `seed` as the next version of `os`. Returns its file too.
    fn publish(world: &World, seed: u64) -> (Release, PathBuf) {
        let source = source(world, seed);
        (world.publish(&source, "os"), source)
    }

    fn source(world: &World, seed: u64) -> PathBuf {
        let path = world.path(&format!("source-{seed}"));
        image::mixed(&path, SIZE, seed);
        path
    }

    /// `heal` or `check` of the file `disk`, from the repository's folder.
    fn on_disk(world: &World, subcommand: &str, image: &str) -> Cmd {
        world.host(subcommand, image, &world.repo).flag("--disk", world.path("disk"))
    }
}
