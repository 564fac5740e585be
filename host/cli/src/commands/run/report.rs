//! Says how a VM has ended, where its status does not.

use rekindle_format::ImageRef;
use rekindle_sandbox::Exit;

use crate::output::note;

/// The monitor has spoken for itself, in its log.
pub fn explain(exit: &Exit, image: &ImageRef) {
    match exit {
        Exit::PoweredOff | Exit::Monitor(_) => {}
        Exit::ProgramLost => note(&format!(
            "rekindle: {image}: the guest stopped before its program ended; \
             --cmdline 'console=ttyS0 panic=-1' shows what its kernel says"
        )),
        Exit::Program(program) => {
            program.error.as_ref().inspect(|why| note(&format!("rekindle: {image}: {why}")));
            if !program.is_flushed {
                note(&format!(
                    "rekindle: {image}: the program ended with status {}, but the guest did not shut down; \
                     its last output, and writes that it had not flushed, may be lost",
                    program.status
                ));
            }
        }
    }
}
