// naga includes this too. `metal_stdlib` has all that it uses.
