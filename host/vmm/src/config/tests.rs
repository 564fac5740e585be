use serde_json::{Value, json};

use super::*;
use crate::error::Error;

/// A configuration whose kernel and drives are all one empty file.
fn config(drives: &[Value]) -> Result<Config, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut drives = drives.to_vec();
    for drive in &mut drives {
        drive["path_on_host"] = json!(file.path());
    }
    let body = json!({"boot-source": {"kernel_image_path": file.path()}, "drives": drives});
    ConfigFile::parse(body.to_string().as_bytes())?.check()
}

#[test]
fn the_root_device_comes_first_and_the_others_keep_their_order() {
    let drive = |id, root| json!({"drive_id": id, "is_root_device": root});
    let config = config(&[drive("z", false), drive("root", true), drive("a", false)]).unwrap();
    assert_eq!(config.drives().map(|drive| &drive.id).collect::<Vec<_>>(), ["root", "z", "a"]);
    assert_eq!(config.root_arguments(None), ["root=/dev/vda", "rw"]);
}

#[test]
fn the_root_arguments_follow_the_drive() {
    let mut drive =
        json!({"drive_id": "a", "is_root_device": true, "is_read_only": true, "partuuid": "0e-01"});
    assert_eq!(
        config(&[drive.clone()]).unwrap().root_arguments(None),
        ["root=PARTUUID=0e-01", "ro"]
    );
    drive["is_root_device"] = json!(false);
    assert!(config(&[drive]).unwrap().root_arguments(None).is_empty());
}

#[test]
fn a_file_cannot_name_a_drive_twice() {
    let drive = json!({"drive_id": "a", "is_root_device": false});
    let error = config(&[drive.clone(), drive]).err().unwrap();
    assert_eq!(error.to_string(), "two drives have the ID a");
}
