//! A guest's TPM: the registers that it sees, and the link to the attester behind them.

pub mod attester;
pub mod crb;
