// A score past fp16's range is stored as its largest value: an infinite one would turn the row's softmax into NaN.
vec4 storable(uint format, vec4 values) {
    if (format != FORMAT_FP16) return values;
    return mix(values, sign(values) * 65504.0, greaterThan(abs(values), vec4(65504.0)));
}
