//! Reads certificate authorities in the forms that curl takes: a PEM file under any of OpenSSL's
//! labels, a DER file, or a folder of them.

use std::fs;
use std::io::Read;
use std::path::Path;

use der::asn1::AnyRef;
use der::{Decode, Reader, SliceReader, Tag, Tagged};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const MAX_FILE_SIZE: u64 = 16 << 20;
/// The identifiers serverAuth and anyExtendedKeyUsage.
const SERVER_USES: [&[u8]; 2] = [b"\x2b\x06\x01\x05\x05\x07\x03\x01", b"\x55\x1d\x25\x00"];

type Certificates = Vec<CertificateDer<'static>>;

/// At least one of them is valid.
pub(super) fn read(path: &Path) -> Result<Certificates, String> {
    let certificates = match fs::read_dir(path) {
        // Such a folder holds other things too.
        Ok(entries) => entries.flatten().flat_map(|it| read_file(&it.path())).flatten().collect(),
        Err(_) => read_file(path)?,
    };
    match RootCertStore::empty().add_parsable_certificates(certificates.iter().cloned()) {
        (0, _) => Err("it holds no valid certificate that is trusted for servers".to_owned()),
        _ => Ok(certificates),
    }
}

fn read_file(path: &Path) -> Result<Certificates, String> {
    if !fs::metadata(path).map_err(|why| why.to_string())?.is_file() {
        return Err("it is not a plain file".to_owned());
    }
    let mut bytes = Vec::new();
    let read =
        fs::File::open(path).and_then(|it| it.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes));
    if read.map_err(|why| why.to_string())? as u64 > MAX_FILE_SIZE {
        return Err("it is larger than 16 MiB".to_owned());
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if !text.contains("-----BEGIN ") {
        return Ok(Vec::from_iter(for_servers(&bytes)));
    }
    let pem = Vec::from_iter(text.split(['\n', '\r']).map(str::trim)).join("\n");
    let pem = pem.replace(" TRUSTED CERTIFICATE-", " CERTIFICATE-");
    let pem = pem.replace(" X509 CERTIFICATE-", " CERTIFICATE-");
    let sections: Result<Certificates, _> =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    let sections = sections.map_err(|_| "one of its PEM sections is damaged or cut short")?;
    Ok(sections.iter().filter_map(|section| for_servers(section)).collect())
}

/// The certificate that `der` starts with, unless OpenSSL's trust settings follow it and rule out
/// servers. Those list the uses that it is trusted for, and under tag 0 those that it is not.
fn for_servers(der: &[u8]) -> Option<CertificateDer<'static>> {
    let (certificate, settings) = der.split_at(SliceReader::new(der).ok()?.tlv_bytes().ok()?.len());
    if !settings.is_empty() {
        for list in elements(AnyRef::from_der(settings).ok()?.value()) {
            let has_servers = elements(list.value()).any(|id| SERVER_USES.contains(&id.value()));
            match list.tag() {
                Tag::Sequence if !has_servers => return None,
                Tag::ContextSpecific { number, .. } if number.value() == 0 && has_servers => {
                    return None;
                }
                _ => {}
            }
        }
    }
    Some(certificate.to_vec().into())
}

fn elements(der: &[u8]) -> impl Iterator<Item = AnyRef<'_>> {
    let mut reader = SliceReader::new(der).ok();
    std::iter::from_fn(move || reader.as_mut()?.decode().ok())
}
