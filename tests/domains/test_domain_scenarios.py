"""Programs with known answers. The host is C, and the default device is G."""

import pytest

import tensorlogic as tl
from tensorlogic import domains as d

C, G, G1 = "cpu:0", "gpu:0", "gpu:1"
p, q, w, x, y, k = *map(d.var, "pqwxy"), d.constant(1)
on = d.on_device


def operator(name):
    return lambda *operands: d.op(name, *operands)


add, mul, neg, exp = map(operator, ["add", "mul", "neg", "exp"])


def pin(expr, device):
    return on(expr, device, constrain_result=True)


def expect(module, places, copies=(), default=G, **options):
    """Checks the devices and the whole list of copies, and that planning again changes nothing."""
    module = module if isinstance(module, dict) else {"main": module}
    result = d.plan_devices(module, default=default, **options)
    for device, exprs in places.items():
        assert [str(result.device_of(expr)) for expr in exprs] == [device] * len(exprs)
    assert len(result.copies) == len(copies)
    assert {(value, str(a), str(b)) for value, a, b in result.copies} == set(copies)
    again = d.plan_devices(result.module, default=default)
    assert (str(again), len(again.copies)) == (str(result), len(copies))
    return result


@pytest.mark.parametrize("default", [G, C])
def test_nothing_annotated_goes_to_the_default(default):
    main = d.function([p, q], mul(s := add(p, k), q))
    expect(main, {default: [p, q, k, s, main]}, default=default)


def test_one_operand_elsewhere():
    main = d.function([p, q, w], mul(on(s := add(p, q), C), w))
    expect(main, {C: [p, q, s], G: [w, main]}, [(s, C, G)])


def test_an_annotated_body_fixes_the_result():
    main = d.function([p, q], on(t := add(on(s := exp(p), G), q), C))
    expect(main, {G: [p, s], C: [q, t, main]}, [(s, G, C)])


def test_explicit_copies_stay_unless_their_ends_are_equal():
    main = d.function([p, q], add(d.device_copy(s := exp(p), C, G), d.device_copy(q, G, G)))
    result = expect(main, {C: [p, s], G: [q, main]}, [(s, C, G)])
    assert str(result).count("device_copy") == 1


def test_a_value_annotated_twice_is_copied_once():
    s = exp(p)
    main = d.function([p, q], add(t := mul(on(s, C), q), on(s, C)))
    result = expect(main, {C: [p, s], G: [q, t, main]}, [(s, C, G)])
    product, copy = result.module["main"].parts[-1].parts
    assert product.parts[0] is copy


def test_an_annotated_let_value_is_fixed():
    u, v, j = map(d.var, "uvj")
    body = d.let(u, on(exp(p), C), d.let(v, neg(q), d.let(j, exp(k), add(u, v))))
    main = d.function([p, q], body)
    expect(main, {C: [p, q, u, v, j, k, main]})


def test_an_annotation_that_ends_a_let_is_not_fixed():
    main = d.function([p], d.let(x, k, on(s := exp(p), C)))
    expect(main, {C: [p, s], G: [x, main]}, [(s, C, G)])


def test_a_function_has_one_signature():
    f, negate = d.var("f"), d.function([x], neg(x))
    s, t = d.call(f, p), d.call(f, q)
    main = d.function([p, q, w], d.let(f, negate, add(on(s, C), mul(on(t, C), w))))
    expect(main, {C: [f, p, q, x, s, t], G: [w, main]}, [(s, C, G), (t, C, G)])
    with pytest.raises(tl.DeviceConflictError):
        expect(d.function([p, q], d.let(f, negate, add(on(s, C), on(t, G)))), {})


@pytest.mark.parametrize("by_name", [True, False])
def test_a_global_with_mixed_parameters(by_name):
    scale = d.function([x, y], mul(on(x, C), y))
    main = d.function([p, q], d.call(d.global_("scale") if by_name else scale, q, p))
    expect({"scale": scale, "main": main}, {C: [x, q], G: [y, p, main]}, [(x, C, G)])


def test_the_field_is_copied_and_not_the_tuple():
    t, split = d.var("t"), d.op("split", p, type=d.tuple_type(*[d.TENSOR] * 3))
    main = d.function([p, q], d.let(t, split, add(d.field(on(t, C), 2), q)))
    result = d.plan_devices({"main": main}, default=G)
    assert [str(result.device_of(expr)) for expr in (p, t, q, main)] == [C, C, G, G]
    [(value, source, destination)] = result.copies
    assert (value.kind, value.name, str(source), str(destination)) == ("field", "2", C, G)
    assert str(d.plan_devices(result.module, default=G)) == str(result)


def test_a_shape_is_read_without_moving_its_tensor():
    main = d.function([p, q], d.reshape_tensor(p, s := d.shape_of(on(q, G))))
    expect(main, {G: [p, q, main], C: [s]})


def test_allocation_takes_its_sizes_from_the_host():
    main = d.function([p, q, w], d.alloc_tensor(storage := d.alloc_storage(p, q, G1), w, k))
    expect(main, {C: [p, q, w, k], G1: [storage, main]})


def test_a_conditional_keeps_its_branches_together():
    s, t = exp(p), neg(on(q, G))
    main = d.function([w, p, q], d.if_(w, pin(s, C), t))
    expect(main, {C: [w, p, s, t, main], G: [q]}, [(q, G, C)])


def test_a_reference_stays_with_its_value():
    r, u = d.var("r"), d.var("u")
    main = d.function([p, q], d.let(r, d.ref(pin(p, C)), d.let(u, d.write(r, on(q, G)), d.read(r))))
    expect(main, {C: [p, r, u, main], G: [q]}, [(q, G, C)])


def test_a_data_type_is_on_one_device():
    clause = (d.construct("Pair", x, y), add(x, y))
    main = d.function([p, q], d.match(d.construct("Pair", pin(p, C), q), [clause]))
    expect(main, {C: [p, q, x, y, main]})


def test_an_input_wanted_in_two_places_is_a_conflict_or_a_copy():
    s, t = mul(p, w), mul(q, w)
    main = d.function([p, q, w], add(on(s, C), on(t, G)))
    with pytest.raises(tl.DeviceConflictError, match=f"(?s){C}.*{G}|{G}.*{C}"):
        expect(main, {})
    expect(main, {C: [p, w, s], G: [q, t, main]}, [(w, C, G), (s, C, G)], on_conflict="copy")


def test_nested_annotations_each_keep_their_copy():
    main = d.function([p], neg(on(inner := on(s := exp(p), C), G1)))
    result = d.plan_devices({"main": main}, default=G)
    assert [str(result.device_of(expr)) for expr in (s, inner, main)] == [C, G1, G]
    assert [(str(a), str(b)) for _, a, b in result.copies] == [(C, G1), (G1, G)]


def test_a_difference_of_scope_is_a_copy_and_a_scope_does_not_spread_over_the_host():
    sizes = d.var("size", device="cpu:0/a"), d.var("alignment", device="cpu:0/b")
    main = d.function([*sizes, p], d.tuple_(d.alloc_storage(*sizes, "gpu:0/b"), on(p, "gpu:0/a")))
    expect(main, {"cpu:0/a": sizes[:1], "cpu:0/b": sizes[1:]}, [(p, "gpu:0/a", "gpu:0/b")])


def test_an_annotated_function_keeps_its_parameters():
    f = d.function([x], neg(x))
    main = d.function([p], d.call(on(f, C), p))
    expect(main, {C: [x, p, main]})


def test_a_recursive_function():
    loop = d.function([x, y], d.if_(x, pin(y, C), d.call(d.global_("loop"), neg(x), y)))
    expect({"loop": loop}, {C: [x, y, loop]})


def test_a_lowered_call_copies_only_what_does_not_match_its_kernel():
    a, b = d.var("a", device="gpu:0/tex"), d.var("b", device=G)
    kernel = d.function([a, b], add(a, b), primitive=True, result_device=G)
    host = d.var("host", device=C)
    main = d.function([host, q], d.call_lowered(kernel, [host, q]))
    expect(main, {G: [q, main]}, [(host, C, "gpu:0/tex")])


def test_invoke_op_keeps_inputs_and_outputs_together():
    kernel = d.function([x], neg(x), primitive=True)
    main = d.function([p, q], d.invoke_op(kernel, [pin(p, G1)], [q]))
    expect(main, {G1: [p, q, main]})


@pytest.mark.parametrize(
    "body",
    [
        lambda f: d.op("map", f, p),
        lambda f: d.device_copy(f, C, G),
        lambda f: d.device_copy(d.ref(p), C, G),
        lambda f: d.call(f, p, p),
        lambda f: d.call(p, p),
    ],
)
def test_an_ill_typed_program_is_refused(body):
    with pytest.raises(TypeError):
        d.plan_devices({"main": d.function([p], body(d.function([x], x)))})
