//! Which of a layer's experts the card holds: those that have been used most of late.
//! `scripts/measure/compare_expert_policies.py` compares that with other policies on real routing.

use kvern_ops::ExpertChoice;

/// A use counts half after so many tokens.
const HALF_LIFE: f32 = 32.0;
/// An absent expert must have so many more uses than a resident one to take its place. With less,
/// chance alone would keep experts moving.
const LEAD: f32 = 5.0;

pub(super) struct Residents {
    /// Each expert's place. The first `count` places are on the card.
    places: Vec<u32>,
    /// Each place's expert.
    experts: Vec<u32>,
    count: usize,
    /// By expert.
    uses: Vec<f32>,
}

impl Residents {
    /// It starts with the first experts.
    pub fn new(experts: usize, count: usize) -> Self {
        let places = Vec::from_iter(0..experts as u32);
        Self { experts: places.clone(), places, count, uses: vec![0.0; experts] }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn places(&self) -> &[u32] {
        &self.places
    }

    /// In the order of their places.
    pub fn absent(&self) -> &[u32] {
        &self.experts[self.count..]
    }

    /// Counts one token's choices, and marks those that the card computes.
    pub fn record(&mut self, choices: &mut [ExpertChoice]) {
        let kept = 0.5_f32.powf(1.0 / HALF_LIFE);
        // The floor keeps an unused expert's count from becoming a slow, subnormal number.
        self.uses.iter_mut().for_each(|uses| *uses = (*uses * kept).max(1e-20));
        for choice in choices {
            self.uses[choice.expert as usize] += 1.0;
            if (self.places[choice.expert as usize] as usize) < self.count {
                choice.expert = ExpertChoice::ELSEWHERE;
            }
        }
    }

    /// The absent expert that should come to the card, if any should.
    pub fn candidate(&self) -> Option<usize> {
        let absent = self.absent().iter().map(|&expert| expert as usize);
        let best = absent.max_by(|&a, &b| self.uses[a].total_cmp(&self.uses[b]))?;
        (self.uses[best] > self.uses[self.least_used()?] + LEAD).then_some(best)
    }

    /// Gives a candidate the place of the least used resident, and returns that place.
    pub fn promote(&mut self, expert: usize) -> usize {
        let leaving = self.least_used().expect("there was a candidate");
        self.experts.swap(self.places[expert] as usize, self.places[leaving] as usize);
        self.places.swap(expert, leaving);
        self.places[expert] as usize
    }

    fn least_used(&self) -> Option<usize> {
        let resident = self.experts[..self.count].iter().map(|&expert| expert as usize);
        resident.min_by(|&a, &b| self.uses[a].total_cmp(&self.uses[b]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each was a hit.
    fn choose(residents: &mut Residents, experts: [u32; 2]) -> [bool; 2] {
        let mut choices = experts.map(|expert| ExpertChoice { expert, weight: 0.5 });
        residents.record(&mut choices);
        if let Some(expert) = residents.candidate() {
            residents.promote(expert);
        }
        choices.map(|choice| choice.expert == ExpertChoice::ELSEWHERE)
    }

    #[test]
    fn an_expert_in_steady_use_takes_an_idle_ones_place_and_later_gives_way() {
        let mut residents = Residents::new(8, 2);
        let hits = Vec::from_iter((0..8).map(|_| choose(&mut residents, [0, 5])[1]));
        assert_eq!(hits, [false, false, false, false, false, false, true, true]);
        assert_eq!(residents.places(), [0, 5, 2, 3, 4, 1, 6, 7]);
        assert_eq!(residents.absent(), [2, 3, 4, 1, 6, 7]);
        assert_eq!((0..30).map(|_| choose(&mut residents, [6, 7])).last(), Some([true, true]));
    }

    #[test]
    fn even_use_moves_nothing() {
        let mut residents = Residents::new(8, 3);
        for token in 0..500 {
            choose(&mut residents, [token % 8, (token + 3) % 8]);
        }
        assert_eq!(residents.absent(), [3, 4, 5, 6, 7]);
    }
}
