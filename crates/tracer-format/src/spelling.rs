//! What a mistyped name may have been meant to be.

/// The candidates that are like `typed`, the closest first, at most `most`.
pub fn nearest<T: AsRef<str>>(
    typed: &str,
    candidates: impl IntoIterator<Item = T>,
    most: usize,
) -> Vec<T> {
    let typed = typed.to_lowercase();
    let scored = candidates.into_iter().filter_map(|candidate| {
        let name = candidate.as_ref().to_lowercase();
        let part = typed.len() >= 3 && name.contains(&typed);
        let similar_length = name.len() <= 2 * typed.len() + 8;
        let alike = if similar_length {
            strsim::normalized_damerau_levenshtein(&typed, &name)
        } else {
            0.0
        };
        (part || alike >= 0.5).then_some((alike + if part { 0.25 } else { 0.0 }, candidate))
    });
    let mut scored: Vec<_> = scored.collect();
    scored
        .sort_by(|one, other| other.0.total_cmp(&one.0).then(one.1.as_ref().cmp(other.1.as_ref())));
    scored.dedup_by(|one, other| one.1.as_ref() == other.1.as_ref());
    scored.into_iter().take(most).map(|it| it.1).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn slips_and_parts_are_recognised_and_other_words_are_not() {
        let nearest = |typed| super::nearest(typed, ["listen", "max-overhead", "max-threads"], 1);
        assert_eq!([nearest("lisen"), nearest("Overhead")], [["listen"], ["max-overhead"]]);
        assert!(nearest("colour").is_empty());
    }
}
