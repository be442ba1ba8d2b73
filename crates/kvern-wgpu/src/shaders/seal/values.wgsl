// Values need no metric, so one job seals them.

fn value_job(index: u32, group: vec3<u32>, job: u32, sinks: u32) {
    thread = index;
    head = group.y;
    value_seal(own_page(), head, sinks);
}
