//! Makes a profile fit a server's limits by folding its smallest stacks together.

use prost::Message;
use tracer_format::model::{OTHER_STACKS, Place};

use super::{
    Profile,
    message::{Label, Sample},
};

#[derive(Clone, Copy)]
pub struct Limits {
    pub samples: usize,
    /// Before compression.
    pub bytes: usize,
}

/// The bytes that frame each sample, and more than the profile's times take.
const FRAMING_BYTES: usize = 4;
const TIME_BYTES: usize = 32;

impl Profile {
    /// The total of each sample type stays the same, also for each process name and container.
    pub fn within(self, limits: Limits) -> Self {
        if self.fits(limits) {
            return self;
        }
        let ranked = self.largest_first();
        let mut kept = ranked.len().min(limits.samples);
        loop {
            kept = kept * 7 / 8;
            let folded = self.keeping(&ranked, kept);
            if kept == 0 || folded.fits(limits) {
                return folded;
            }
            kept = kept.min(kept.saturating_mul(limits.bytes) / folded.bytes());
        }
    }

    fn fits(&self, limits: Limits) -> bool {
        self.samples.len() <= limits.samples && self.bytes() <= limits.bytes
    }

    fn bytes(&self) -> usize {
        let samples = self.samples().map(|sample| sample.encoded_len() + FRAMING_BYTES);
        self.message.encoded_len() + TIME_BYTES + samples.sum::<usize>()
    }

    /// A sample's size is its largest share of any sample type.
    fn largest_first(&self) -> Vec<Sample> {
        let total = |index| self.samples.values().map(|it| it[index] as f64).sum::<f64>().max(1.0);
        let totals = Vec::from_iter((0..self.message.sample_types.len()).map(total));
        let share = |sample: &Sample| {
            let shares = sample.values.iter().zip(&totals).map(|(&it, total)| it as f64 / total);
            shares.fold(0.0, f64::max)
        };
        let mut samples = Vec::from_iter(self.samples());
        samples.sort_by(|left, right| share(right).total_cmp(&share(left)));
        samples
    }

    /// Builds the profile anew, so that it has no names that only folded stacks use.
    fn keeping(&self, ranked: &[Sample], kept: usize) -> Self {
        let text = |index: i64| self.message.strings[index as usize].as_str();
        let types = self.message.sample_types.iter().chain(&self.message.period_type);
        let mut types = Vec::from_iter(types.map(|it| (text(it.kind), text(it.unit))));
        let period = types.pop().unwrap_or_default();
        let mut new = Self::new(&types, period);
        new.prefer(text(self.message.default_sample_type));
        new.message.comments =
            self.message.comments.iter().map(|&it| new.string(text(it))).collect();
        let mut places = Vec::from_iter(&self.locations);
        places.sort_unstable_by_key(|&(_, id)| id);
        let other = Place {
            name: OTHER_STACKS.into(),
            file: String::new(),
            line: 0,
            module: String::new(),
        };
        for (rank, Sample { locations, values, labels }) in ranked.iter().enumerate() {
            let locations = match rank < kept {
                true => {
                    locations.iter().map(|&id| new.location(places[id as usize - 1].0)).collect()
                }
                false => vec![new.location(&other)],
            };
            let labels =
                labels.iter().filter(|it| rank < kept || !matches!(text(it.key), "pid" | "thread"));
            let labels = labels.map(|it| Label {
                key: new.string(text(it.key)),
                text: new.string(text(it.text)),
                number: it.number,
            });
            let labels = labels.collect();
            new.add_sample(locations, labels, values.iter().map(|&it| it as u64));
        }
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stack `n` allocates `n` bytes. Only the first has live bytes.
    fn profile(stacks: u64) -> Profile {
        let mut profile = Profile::of_heap();
        for number in 1..=stacks {
            let name = format!("function_{number:060}");
            let place = Place { name, file: "app.c".into(), line: 1, module: "app".into() };
            let labels = [("process", number % 2), ("thread", number)].map(|(key, text)| Label {
                key: profile.string(key),
                text: profile.string(&text.to_string()),
                number: 0,
            });
            let (locations, live) = (vec![profile.location(&place)], u64::from(number == 1));
            profile.add_sample(locations, labels.into(), [1, number, live, live].into_iter());
        }
        profile
    }

    fn allocated_by(profile: &Profile, process: &str) -> i64 {
        let samples = profile.samples().filter(|it| it.labels[0].text == profile.strings[process]);
        samples.map(|sample| sample.values[1]).sum()
    }

    #[test]
    fn either_limit_is_met_with_the_same_totals_and_the_largest_stacks_of_each_type() {
        for (samples, bytes) in [(100, usize::MAX), (5000, 20_000)] {
            let folded = profile(1000).within(Limits { samples, bytes });
            assert_eq!(["1", "0"].map(|it| allocated_by(&folded, it)), [250_000, 250_500]);
            let has = |number: u32| folded.strings.contains_key(&format!("function_{number:060}"));
            assert_eq!([1, 2, 1000].map(has), [true, false, true]);
            let mut message = folded.message.encode_to_vec();
            folded.samples().for_each(|it| prost::encoding::message::encode(2, &it, &mut message));
            assert!(folded.samples.len() <= samples && message.len() <= bytes);
            assert!(folded.samples.len() > samples / 2 || message.len() > bytes / 2);
        }
    }

    #[test]
    fn profile_that_fits_is_left_whole() {
        let whole = profile(100).within(Limits { samples: 100, bytes: 1 << 20 });
        assert!(whole.samples.len() == 100 && !whole.strings.contains_key(OTHER_STACKS));
    }
}
