//! The measures of a schema from which its cost follows, and how they add up.
//!
//! The unit of cost is one plain subschema. The measures are floats because their products can be
//! astronomical.

/// Work on this many pairs, such as pairs of properties, costs one unit.
pub const PAIRS_PER_UNIT: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Shape {
    /// The cost where it stands. A lone `$ref` only points to its target, which is paid for once.
    pub cost: f64,
    /// The cost with each `$ref` replaced by its target, as combining may do.
    pub inlined: f64,
    /// How many alternatives it has, at the point in it that has most.
    pub branches: f64,
    /// The length of its longest `enum`.
    pub enum_values: f64,
    /// The properties of its widest object.
    pub widest: f64,
    pub members: Entries,
    pub items: Entries,
    /// Its levels of nesting.
    pub depth: usize,
}

/// The members of all the objects in a schema, or the items of all its arrays.
#[derive(Clone, Copy)]
pub struct Entries {
    /// How many have a schema of their own, as in `properties` and `prefixItems`.
    pub listed: f64,
    /// The cost of the largest schema for the rest, as in `additionalProperties` and `items`.
    rest: f64,
}

impl Entries {
    const NONE: Self = Self { listed: 0.0, rest: 0.0 };

    pub fn add_rest(&mut self, rest: Shape) {
        // A copy of a leaf takes the place of another, and so costs nothing.
        self.rest = self.rest.max(rest.inlined - 1.0);
    }

    /// Each entry that one schema lists gets a copy of the other's schema for the rest.
    pub fn cost_with(self, other: Self) -> f64 {
        self.listed * other.rest + other.listed * self.rest
    }

    fn merge(self, other: Self) -> Self {
        Self { listed: self.listed + other.listed, rest: self.rest.max(other.rest) }
    }
}

impl Shape {
    pub const LEAF: Self = Self {
        cost: 1.0,
        inlined: 1.0,
        branches: 1.0,
        enum_values: 0.0,
        widest: 0.0,
        members: Entries::NONE,
        items: Entries::NONE,
        depth: 0,
    };

    pub fn add_cost(&mut self, cost: f64) {
        self.cost += cost;
        self.inlined += cost;
    }

    /// For an object with this many properties.
    pub fn add_properties(&mut self, count: f64) {
        self.widest = self.widest.max(count);
        self.members.listed += count;
    }

    pub fn add_child(&mut self, child: Self) {
        self.cost += child.cost;
        self.inlined += child.inlined;
        self.branches = self.branches.max(child.branches);
        self.enum_values = self.enum_values.max(child.enum_values);
        self.widest = self.widest.max(child.widest);
        self.members = self.members.merge(child.members);
        self.items = self.items.merge(child.items);
        self.depth = self.depth.max(child.depth);
    }

    /// The schema for values that fit both, as llguidance builds it.
    pub fn combine(self, other: Self) -> Self {
        // Each alternative of one keeps a copy of the other. A value of an `enum` gets one too, but
        // only for a moment.
        let copies =
            |of: Self, by: Self| of.inlined * (by.branches + by.enum_values / PAIRS_PER_UNIT);
        let cost = copies(self, other)
            + copies(other, self)
            + self.members.cost_with(other.members)
            + self.items.cost_with(other.items);
        Self {
            cost,
            inlined: cost,
            branches: self.branches * other.branches,
            enum_values: self.enum_values.max(other.enum_values),
            widest: self.widest + other.widest,
            members: self.members.merge(other.members),
            items: self.items.merge(other.items),
            depth: self.depth.max(other.depth),
        }
    }
}
