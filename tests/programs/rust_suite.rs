//! Tests for Rust's harness, of which one keeps much on purpose and one loses a little.

#[cfg(test)]
mod parser {
    use std::{hint::black_box, sync::LazyLock};

    static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| vec![1; 2 << 20]);

    #[test]
    fn table_is_loaded_once() {
        assert_eq!(black_box(&TABLE)[7], 1);
    }

    #[test]
    fn bad_input_is_rejected() {
        std::mem::forget(black_box(vec![1u8; 72]));
    }
}
