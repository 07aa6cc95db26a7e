//! Runs the Rust samples in the docs as doctests.
#![cfg(doctest)]

#[doc = include_str!("../../../../README.md")]
struct Readme;

#[doc = include_str!("../../../../docs/rust.md")]
struct Guide;
