//! Holds the manual to the code.

mod kubernetes;
mod links;
