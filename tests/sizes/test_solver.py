"""The solver settles maybe-baked sizes, and keeps what is left as conditions."""

from onnxfix._sizes.algebra import Kind, Size, Symbol
from onnxfix._sizes.dims import Dim, joined, merged
from onnxfix._sizes.solver import Solver

NODE = object()


def free(name, traced):
    return Dim.of(Symbol(name, Kind.FREE, traced))


def unknown(traced):
    return Dim.of(Symbol(str(traced), Kind.MAYBE_BAKED, traced))


BATCH, SEQ = free("batch", 2), free("seq", 12)


def solved(*equations):
    solver = Solver()
    for a, b in equations:
        solver.unify(Dim.of(a), Dim.of(b), NODE)
    return solver


def conditions(solver):
    return [str(condition) for condition in solver.conditions()]


def test_a_size_flows_back_through_a_chain():
    a, b, c = unknown(12), unknown(12), unknown(12)
    solver = solved((a, b), (b, c), (c, SEQ))
    assert [solver.resolve(dim) for dim in (a, b, c)] == [SEQ] * 3
    assert conditions(solver) == []


def test_a_linear_equation_is_solved_and_leaves_its_remainder_as_a_condition():
    blocks = unknown(3)
    solver = solved((blocks.size * 4, SEQ))
    assert solver.resolve(blocks).size == SEQ.size // 4
    assert conditions(solver) == ["4*(seq//4) == seq"]


def test_factors_are_matched_by_stride_and_not_by_number():
    outer, inner = unknown(12), unknown(2)
    solver = solved((merged([outer, inner]), merged([SEQ, BATCH])))
    assert (solver.resolve(outer), solver.resolve(inner)) == (SEQ, BATCH)


def test_parts_are_matched_in_order():
    past, old, new = free("past", 12), unknown(12), unknown(12)
    solver = solved((joined([old, new]), joined([past, SEQ])))
    assert (solver.resolve(old), solver.resolve(new)) == (past, SEQ)


def test_an_equation_in_two_unknowns_waits_for_one_of_them():
    a, b = unknown(5), unknown(7)
    solver = solved((a.size + b.size, SEQ))
    assert solver.resolve(a) == a
    assert solver.pending(a.size.symbol) == [a.size + b.size - SEQ.size]
    solver.unify(b, Dim.of(7), NODE)
    assert solver.resolve(a).size == SEQ.size - 7


def test_sizes_that_differed_at_export_are_never_tied():
    count = unknown(11)
    assert solved((count, SEQ)).resolve(count) == count


def test_a_number_against_a_free_axis_is_a_condition_and_the_axis_goes_on():
    solver = Solver()
    assert solver.unify(Dim.of(12), SEQ, NODE) == SEQ
    assert conditions(solver) == ["12 == seq"]


def test_what_always_holds_or_follows_the_data_is_no_condition():
    solver = solved((Symbol("?", Kind.DATA, 2), SEQ))
    solver.require(SEQ.size + 1, Size.of(2), False, NODE)
    solver.require(SEQ.size, Size.of(3), False, NODE)
    assert conditions(solver) == ["seq >= 3"]
