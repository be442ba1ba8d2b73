//! The sampler's stages, by llama.cpp's names for them.

use super::SamplerOptions;

/// One stage of the sampler.
struct Stage {
    name: &'static str,
    is_on: fn(&SamplerOptions) -> bool,
    turn_off: fn(&mut SamplerOptions),
}

/// In their fixed order, which is llama-server's default.
const STAGES: [Stage; 10] = [
    Stage {
        name: "penalties",
        is_on: |it| {
            (it.repeat_penalty, it.presence_penalty, it.frequency_penalty) != (1.0, 0.0, 0.0)
        },
        turn_off: |it| it.repeat_last_n = 0,
    },
    Stage {
        name: "dry",
        is_on: |it| it.dry_multiplier > 0.0,
        turn_off: |it| it.dry_multiplier = 0.0,
    },
    Stage {
        name: "top_n_sigma",
        is_on: |it| it.top_n_sigma > 0.0,
        turn_off: |it| it.top_n_sigma = -1.0,
    },
    Stage { name: "top_k", is_on: |it| it.top_k > 0, turn_off: |it| it.top_k = 0 },
    Stage { name: "typ_p", is_on: |it| it.typical_p < 1.0, turn_off: |it| it.typical_p = 1.0 },
    Stage { name: "top_p", is_on: |it| it.top_p < 1.0, turn_off: |it| it.top_p = 1.0 },
    Stage { name: "min_p", is_on: |it| it.min_p > 0.0, turn_off: |it| it.min_p = 0.0 },
    Stage {
        name: "xtc",
        is_on: |it| it.xtc_probability > 0.0,
        turn_off: |it| it.xtc_probability = 0.0,
    },
    Stage { name: "infill", is_on: |it| it.infill, turn_off: |it| it.infill = false },
    Stage {
        name: "temperature",
        is_on: |it| it.temperature != 1.0,
        turn_off: |it| it.temperature = 1.0,
    },
];

impl SamplerOptions {
    /// Turns off the stages that a list leaves out. The order matters only for those that do something.
    /// The error continues a sentence about the list.
    #[doc(hidden)]
    pub fn keep_stages<'a>(
        &mut self,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Result<(), String> {
        let known = STAGES.map(|stage| stage.name).join(", ");
        let (mut is_kept, mut earliest) = ([false; STAGES.len()], 0);
        for name in names {
            let name = match name {
                // This does nothing, since its target is refused.
                "adaptive_p" => continue,
                "typical_p" | "typical" => "typ_p",
                "temp" => "temperature",
                name => name,
            };
            let index = STAGES.iter().position(|stage| stage.name == name);
            let index =
                index.ok_or_else(|| format!("has {name:.40}, which is not one of {known}"))?;
            self.infill |= name == "infill";
            is_kept[index] = true;
            if (STAGES[index].is_on)(self) {
                if index < earliest {
                    return Err(format!("must be in the order {known}, which kvern cannot change"));
                }
                earliest = index + 1;
            }
        }
        for (stage, _) in STAGES.iter().zip(is_kept).filter(|(_, is_kept)| !is_kept) {
            (stage.turn_off)(self);
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn stage_names(&self) -> Vec<&'static str> {
        STAGES
            .iter()
            .map(|stage| stage.name)
            .filter(|&name| name != "infill" || self.infill)
            .collect()
    }
}
