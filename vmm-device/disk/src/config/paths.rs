//! Paths as people write them in a file, where no shell has seen them.

use std::path::{Path, PathBuf};

/// `~` is the home folder, and any other relative path starts at `folder`.
pub fn resolve_path(folder: &Path, written: &Path) -> Result<PathBuf, String> {
    if let Ok(rest) = written.strip_prefix("~") {
        let home = std::env::home_dir().filter(|home| home.is_absolute());
        let unknown = || format!("there is no home folder for {written:?}; set HOME");
        return home.map(|home| home.join(rest)).ok_or_else(unknown);
    }
    match written.as_os_str().as_encoded_bytes() {
        [] => Err("a path in it is empty".to_owned()),
        [b'~', ..] => Err(format!(
            "{written:?} names another user's home; write the whole path, or put ./ before it"
        )),
        _ => Ok(folder.join(written)),
    }
}

/// The same for an origin, which may be a URL. A folder becomes absolute.
pub fn resolve_origin(folder: &Path, written: &str) -> Result<String, String> {
    match written.trim() {
        path if path.starts_with('~') => {
            Ok(resolve_path(folder, Path::new(path))?.to_string_lossy().into_owned())
        }
        origin => Ok(absolute_origin(folder, origin)),
    }
}

/// A URL as it is, and a folder as a process with another working folder would have to name it.
pub fn absolute_origin(base: &Path, origin: &str) -> String {
    let origin = origin.trim();
    if origin.is_empty() || origin.contains("://") {
        return origin.to_owned();
    }
    let path = base.join(origin);
    std::path::absolute(&path).unwrap_or(path).to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_that_starts_a_path_is_the_home_folder() {
        let home = std::env::home_dir().unwrap();
        let resolve = |written| resolve_path(Path::new("/etc"), Path::new(written));
        assert_eq!(resolve("~/state"), Ok(home.join("state")));
        assert_eq!(resolve("./~/a~"), Ok("/etc/~/a~".into()));
        assert!(resolve("~ann/state").unwrap_err().contains("another user's home"));
        assert_eq!(
            resolve_origin(Path::new("/etc"), " ~/repo").map(Into::into),
            Ok(home.join("repo"))
        );
    }
}
