//! How the decode kernel's passes over the cache share out a KV head's queries. No query's result
//! depends on this.

use std::ops::Range;

/// The queries in a set: the columns of one tensor-core product.
pub(super) const QUERIES: usize = 8;

/// The passes of one launch.
#[derive(Debug, PartialEq)]
pub(super) struct Passes {
    /// In each pass. Two take longer than one, but far less than twice as long. Three spill some
    /// registers, and so only spare an odd set a pass of its own.
    pub sets: usize,
    pub queries: Range<usize>,
    /// How many have blocks of their own. Those blocks take the others in turn.
    pub side_by_side: usize,
}

impl Passes {
    /// The launches for so many queries, where the card has room for `at_once` passes, and a block
    /// for `most_sets` sets.
    pub fn choose(queries: usize, at_once: usize, most_sets: usize) -> Vec<Self> {
        let sets = queries.div_ceil(QUERIES);
        if sets <= at_once || most_sets == 1 {
            return vec![Self { sets: 1, queries: 0..queries, side_by_side: sets }];
        }
        if at_once > 1 || sets.is_multiple_of(2) {
            let side_by_side = sets.div_ceil(2).min(at_once);
            return vec![Self { sets: 2, queries: 0..queries, side_by_side }];
        }
        let last_sets = if most_sets >= 3 { 3 } else { 1 };
        let paired = (sets - last_sets) * QUERIES;
        let launches = [(2, 0..paired), (last_sets, paired..queries)];
        let wanted = launches.into_iter().filter(|(_, queries)| !queries.is_empty());
        wanted.map(|(sets, queries)| Self { sets, queries, side_by_side: 1 }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_are_paired_only_where_the_card_is_full() {
        let chosen = |queries, at_once| {
            let launches = Passes::choose(queries, at_once, 3);
            Vec::from_iter(launches.into_iter().map(|it| (it.sets, it.queries, it.side_by_side)))
        };
        assert_eq!(chosen(24, 33), [(1, 0..24, 3)]);
        assert_eq!(chosen(24, 2), [(2, 0..24, 2)]);
        assert_eq!(chosen(24, 1), [(3, 0..24, 1)]);
        assert_eq!(chosen(40, 1), [(2, 0..16, 1), (3, 16..40, 1)]);
        assert_eq!(Passes::choose(24, 1, 2).iter().map(|it| it.sets).collect::<Vec<_>>(), [2, 1]);
        assert_eq!(chosen(30, 1), [(2, 0..30, 1)]);
        assert_eq!(chosen(6, 1), [(1, 0..6, 1)]);
    }
}
