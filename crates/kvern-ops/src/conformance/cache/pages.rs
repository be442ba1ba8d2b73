//! Judging the pages that a backend has stored.

use kvern_formats::{CacheLayout, Encoding, PAGE_TOKENS, SINK_TOKENS, Side};

use super::trial::{STALE, Trial, page_table, region_bytes};
use super::{Data, Run, Scenario};
use crate::Region;
use crate::bounds::{allowed_loss, distance, length};
use crate::conformance::Check;
use crate::conformance::check::expect;

impl Scenario {
    /// Decodes what the backend stored, with the formats' own scalar code.
    pub(super) fn check_pages(
        &self,
        trial: &mut Trial,
        layout: &CacheLayout,
        side: Side,
        truth: &[Vec<f32>; 2],
    ) -> Check {
        let Trial { tested, reference, shape, capacity } = trial;
        let (page_layout, width) = (layout.page(side), self.kv_heads * self.head_size);
        let (ty, page_bytes) = (page_layout.ty(), page_layout.page_bytes());
        let region = if side == Side::Key { Region::Keys } else { Region::Values };
        let pages = region_bytes(tested, shape, *capacity, region)?;
        let reference_pages = region_bytes(reference, shape, *capacity, region)?;
        let slots = region_bytes(tested, shape, *capacity, Region::Slots)?;
        let mut unused =
            pages[..page_bytes].iter().chain(&slots[layout.slot_bytes()..2 * layout.slot_bytes()]);
        expect(unused.all(|&byte| byte == STALE), || {
            "a page or slot of no sequence was written".into()
        })?;

        let (mut actual, mut expected, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for (sequence, truth) in truth.iter().enumerate() {
            let (table, len) = (page_table(sequence), truth.len() / width);
            let paged = if ty.is_sealed() { SINK_TOKENS..len - len % PAGE_TOKENS } else { 0..len };
            for position in paged {
                let start = table[position / PAGE_TOKENS] as usize * page_bytes;
                for (pages, decoded) in [(&pages, &mut actual), (&reference_pages, &mut expected)] {
                    let mut row = vec![0.0; width];
                    page_layout.read_row(&pages[start..], position % PAGE_TOKENS, &mut row);
                    decoded.extend(row);
                }
                wanted.extend(&truth[position * width..][..width]);
            }
        }
        // The offset keys have unit variance around their offset, which must cost nothing.
        let has_offset = self.data == Data::Offset && side == Side::Key;
        let size = if has_offset { (wanted.len() as f64).sqrt() } else { length(&wanted) };
        let (loss, allowed) = (distance(&actual, &wanted) / size, allowed_loss(ty));
        expect(loss <= allowed, || {
            format!("{side:?}s lose {loss:.2e}, and {ty} may lose {allowed:.1e}")
        })?;

        let (difference, due) =
            (distance(&actual, &expected) / size, distance(&expected, &wanted) / size);
        match ty.encoding() {
            _ if self.run != Run::Append => Ok(()),
            // Error feedback is the encoder's choice. Without it the plain loss is no higher.
            Encoding::Sealed(_) => expect(loss <= 1.03 * due, || {
                format!("{side:?}s lose {loss:.3}, and the reference's {due:.3}")
            }),
            _ => expect(difference <= 0.1 * allowed.max(1e-5), || {
                format!("{side:?}s are {difference:.2e} from the reference's")
            }),
        }
    }
}
