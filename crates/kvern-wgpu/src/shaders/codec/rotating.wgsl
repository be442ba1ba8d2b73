// The columns that a rotation works on in place. A rotation starts and ends with a barrier.

var<workgroup> rotating: array<f32, ROTATING_COLUMNS>;
