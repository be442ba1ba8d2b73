// The columns that a rotation works on in place. `Lanes` is one row, or four side by side.
// A rotation starts and ends with a barrier.

var<workgroup> rotating: array<Lanes, ROTATING_COLUMNS>;
