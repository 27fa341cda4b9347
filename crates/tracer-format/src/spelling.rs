//! "Did you mean" suggestions for a mistyped name.

/// Up to `limit` candidates that resemble `typed`, the closest first.
pub fn nearest<T: AsRef<str>>(
    typed: &str,
    candidates: impl IntoIterator<Item = T>,
    limit: usize,
) -> Vec<T> {
    let typed = typed.to_lowercase();
    let scored = candidates.into_iter().filter_map(|candidate| {
        let name = candidate.as_ref().to_lowercase();
        let is_substring = typed.len() >= 3 && name.contains(&typed);
        let similar_length = name.len() <= 2 * typed.len() + 8;
        let similarity = if similar_length {
            strsim::normalized_damerau_levenshtein(&typed, &name)
        } else {
            0.0
        };
        (is_substring || similarity >= 0.5)
            .then_some((similarity + if is_substring { 0.25 } else { 0.0 }, candidate))
    });
    let mut scored: Vec<_> = scored.collect();
    scored.sort_by(|(a_score, a), (b_score, b)| {
        b_score.total_cmp(a_score).then(a.as_ref().cmp(b.as_ref()))
    });
    scored.dedup_by(|(_, a), (_, b)| a.as_ref() == b.as_ref());
    scored.into_iter().take(limit).map(|(_, candidate)| candidate).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn typos_and_substrings_are_recognised_and_other_words_are_not() {
        let nearest = |typed| super::nearest(typed, ["listen", "max-overhead", "max-threads"], 1);
        assert_eq!([nearest("lisen"), nearest("Overhead")], [["listen"], ["max-overhead"]]);
        assert!(nearest("colour").is_empty());
    }
}
