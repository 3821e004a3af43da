// Delete and rederive, with counts and rounds in the place of a backward search.
//
// Each distinct row is stored with its *copies*, which is how often it is in the result, and its *derivations*:
// how often the first term, and the step from the stored copies, produce it. At rest the two are equal, or under
// UNION the copies are one. Its *round* is past those of all its parents at the time that it came, and its *supports*
// are its derivations from earlier rounds. Rows on a cycle derive each other, but they cannot all support each other.
// A change takes two phases:
//
//   1. Count the derivations that changed inputs add and take away. Retract each row that has no support left, and
//      count what follows from that.
//   2. Restore the rows that still have derivations, add the new ones, and step from those until nothing changes.
#include "engine/fixpoint.hpp"

#include "engine/joins/render.hpp"
#include "engine/storage/apply.hpp"
#include "engine/storage/key_hash.hpp"
#include "engine/storage/order.hpp"
#include "pg/session/snapshots.hpp"

namespace trickle::engine {

namespace {

enum class Phase { Retract, Restore };

/// What follows a row's own columns in the arrangement. The last is the latest round of any parent that it has had.
enum {
    round_offset,
    copies_offset,
    hash_offset,
    derivations_offset,
    supports_offset,
    latest_parent_offset,
    stored_numbers
};

/// Derivations that rows have gained or lost.
class Derivations {
  public:
    struct Gain {
        int64 parent_round;
        int64 weight;
    };

    Derivations(const RowShape &shape, MemoryContext pool)
        : shape_(shape), context_(pg::make_context("trickle derivations", pool)), parts_(pg::in_context(context_, [&] {
              TupleDesc columns = shape.descriptor(0, 3);
              return pg::make<Parts>(
                  SortedRows(columns, list_make2(by_number(shape.size()), by_number(shape.size() + 1))),
                  HeldRow(columns), RowBuffer(columns->natts), pg::first_numbers(shape.size()));
          })) {}

    /// With no weight, the row is only looked at again.
    void add(Row row, Gain gain) const {
        const RowBuffer &own = parts_->row;
        shape_.normalize(row, own.values, own.nulls);
        for (int column = shape_.size();
             int64 number : {shape_.hash(own, parts_->columns.span()), gain.parent_round, gain.weight})
            own.set(column++, Int64GetDatum(number));
        parts_->sorted.add(own);
    }

    /// Calls `visit(row, gains)` for each distinct row, and frees them all.
    template <class Visit>
    void consume(Visit visit) const {
        SortedRows &sorted = parts_->sorted;
        MemoryContext row_context = pg::make_context("trickle row", context_);
        auto number = [&](Row row, int offset) { return DatumGetInt64(row.values[shape_.size() + offset]); };
        for (sorted.rewind(); std::optional<Row> next = sorted.current(); MemoryContextReset(row_context))
            pg::in_context(row_context, [&] {
                parts_->first.hold(*next);
                pg::Vector<Gain> gains;
                for (; (next = sorted.current()) && shape_.same(*next, parts_->first); sorted.advance())
                    if (!gains.empty() && gains.back().parent_round == number(*next, 1))
                        gains.back().weight += number(*next, 2);
                    else
                        gains.push_back({number(*next, 1), number(*next, 2)});
                visit(Row(parts_->first), gains.span());
                // Another with the same hash may have come between two of this one.
                if (next && number(*next, 0) == number(parts_->first, 0))
                    pg::see_own_writes();
            });
        sorted.end();
        MemoryContextDelete(context_);
    }

  private:
    struct Parts {
        SortedRows sorted;
        HeldRow first;
        RowBuffer row;
        pg::Vector<int> columns;
    };
    RowShape shape_;
    MemoryContext context_;
    Parts *parts_;
};

class Recursion {
  public:
    /// `output` may be null.
    Recursion(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta *output);

    Derivations new_rows() const { return {shape_, evaluator_.pool()}; }
    /// Adds what the changes of the inputs make of the step from the stored rows.
    void add_steps(const Derivations &rows) const;
    void run(Derivations rows, Phase phase);

    /// The rows that the first phase has left with other copies than they should have.
    const Derivations &unsettled() const { return unsettled_; }
    RowCounts counts() const { return counts_; }

  private:
    struct Pass {
        Phase phase;
        Writer writer;
        Lookup lookup;
        /// The change in copies, to step from.
        Delta *frontier;
        /// Rows that may now stand in for an equal one that has gone.
        std::optional<Derivations> stand_ins = {};
    };

    Delta *pass(const Derivations &rows, Phase phase);
    void visit(Row row, std::span<const Derivations::Gain> gains, Pass &pass);
    bool defers_to_equal(Row row, bool can_stand_in, Pass &pass);
    bool displaces(Row row, TupleTableSlot *stored, Pass &pass);
    Derivations step(Delta *frontier);
    int64 number(Row stored, int offset) const { return DatumGetInt64(stored.values[width_ + offset]); }

    const plan::Stage &stage_;
    const Locator &locator_;
    Evaluator &evaluator_;
    Delta *output_;
    int width_;
    RowShape shape_;
    RowShape stage_shape_;
    pg::Vector<int> all_columns_;
    bool is_union_;
    /// Under UNION, only if equal rows can look different.
    std::optional<KeyColumns> lookalikes_;
    RowBuffer row_;
    Derivations unsettled_;
    MemoryContext round_context_ = pg::make_context("trickle recursion");
    RowCounts counts_;
};

Recursion::Recursion(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta *output)
    : stage_(stage), locator_(locator), evaluator_(evaluator), output_(output),
      width_(stage.columns.size() - hash_offset), shape_(stage.columns.span().first(width_)),
      stage_shape_(stage.columns.span()), all_columns_(pg::first_numbers(width_)),
      is_union_(!stage.fixpoint.distinct.empty()), row_(width_ + stored_numbers), unsettled_(new_rows()) {
    if (stage.fixpoint.hops || (is_union_ && !std::ranges::all_of(stage.columns.span(), pg::equal_means_identical)))
        lookalikes_.emplace(stage.columns.span().first(width_), stage.fixpoint.distinct.span());
}

/// Takes the stored row out of the result if this equal one has fewer hops. All that follows from it gains as much.
bool Recursion::displaces(Row row, TupleTableSlot *stored, Pass &pass) {
    std::optional<int> column = stage_.fixpoint.hops;
    Row old = Row::of(stored);
    if (!column || row.nulls[*column] ||
        DatumGetIntervalP(row.values[*column])->day >= DatumGetIntervalP(old.values[*column])->day)
        return false;
    RowBuffer displaced(width_ + stored_numbers);
    old.copy_to(displaced.values, displaced.nulls, width_ + stored_numbers);
    for (int offset : {copies_offset, supports_offset})
        displaced.set(width_ + offset, Int64GetDatum(0));
    pass.frontier->add(old, -1);
    if (output_) {
        output_->add(old, -1);
        output_->add(displaced, 1);
    }
    pass.writer.update(stored, displaced);
    return true;
}

/// Whether an equal row is in the result. If this one cannot be, it offers the place to the others.
bool Recursion::defers_to_equal(Row row, bool can_stand_in, Pass &pass) {
    pass.lookup.start(row_);
    while (TupleTableSlot *slot = pass.lookup.next()) {
        Row other = Row::of(slot);
        if (!lookalikes_ || !lookalikes_->same(other, row) || shape_.same(other, row))
            continue;
        if (number(other, copies_offset) > 0 && can_stand_in)
            return !displaces(row, slot, pass);
        if (!can_stand_in && pass.stand_ins)
            pass.stand_ins->add(other, {});
    }
    return false;
}

void Recursion::visit(Row row, std::span<const Derivations::Gain> gains, Pass &pass) {
    std::array<int64, stored_numbers> old = {};
    old[hash_offset] = lookalikes_ ? lookalikes_->hash(row) : shape_.hash(row, all_columns_.span());
    row.copy_to(row_.values, row_.nulls, width_);
    row_.set(width_ + hash_offset, Int64GetDatum(old[hash_offset]));
    auto find = [&] {
        pass.lookup.start(row_);
        TupleTableSlot *slot = pass.lookup.next();
        while (slot && !shape_.same(Row::of(slot), row))
            slot = pass.lookup.next();
        return slot;
    };
    TupleTableSlot *stored = find();
    for (int offset = 0; stored && offset < stored_numbers; offset++)
        old[offset] = number(Row::of(stored), offset);

    std::array numbers = old;
    auto &[round, copies, hash, derivations, supports, latest_parent] = numbers;
    for (const Derivations::Gain &gain : gains) {
        derivations += gain.weight;
        supports += copies > 0 && gain.parent_round < round ? gain.weight : 0;
        latest_parent = gain.weight > 0 ? std::max(latest_parent, gain.parent_round) : latest_parent;
    }
    if (derivations < 0 || supports < 0)
        raise_diverged(pass.writer.table());

    int64 wanted = is_union_ ? derivations > 0 : derivations;
    copies = pass.phase == Phase::Restore ? wanted : supports > 0 ? copies : 0;
    if (pass.phase == Phase::Restore && lookalikes_ && old[copies_offset] == 0) {
        copies = defers_to_equal(row, derivations > 0, pass) ? 0 : copies;
        stored = find();
    }
    if (copies > 0 && old[copies_offset] == 0) {
        round = latest_parent + 1;
        supports = derivations;
    }
    if (pass.phase == Phase::Retract && (copies != wanted || (lookalikes_ && copies == 0)))
        unsettled_.add(row, {});
    bool is_kept = derivations > 0 || copies > 0;
    if (numbers == old || (!is_kept && !stored))
        return;

    for (int offset = 0; offset < stored_numbers; offset++)
        row_.set(width_ + offset, Int64GetDatum(offset == copies_offset ? 1 : numbers[offset]));
    if (copies != old[copies_offset])
        pass.frontier->add(row_, copies - old[copies_offset]);
    row_.set(width_ + copies_offset, Int64GetDatum(copies));
    if (output_ && stored)
        output_->add(Row::of(stored), -1);
    if (output_ && is_kept)
        output_->add(row_, 1);
    pass.writer.replace(stored, is_kept ? std::optional<Row>(row_) : std::nullopt);
    // An equal row later in this pass must see it.
    if (lookalikes_)
        pg::see_own_writes();
}

Delta *Recursion::pass(const Derivations &rows, Phase phase) {
    return pg::in_context(round_context_, [&] {
        Writer writer(locator_.table);
        Pass pass{phase, writer, Lookup(locator_, writer), Delta::create(stage_shape_, evaluator_.pool())};
        auto visit_one = [&](Row row, std::span<const Derivations::Gain> gains) { visit(row, gains, pass); };
        if (lookalikes_)
            pass.stand_ins = new_rows();
        rows.consume(visit_one);
        if (std::optional<Derivations> stand_ins = std::exchange(pass.stand_ins, std::nullopt))
            stand_ins->consume(visit_one);
        pass.lookup.end();
        counts_ += pass.writer.finish();
        pass.frontier->finish();
        return pass.frontier;
    });
}

void Recursion::add_steps(const Derivations &rows) const {
    evaluator_.run_changes(stage_, stage_.fixpoint.step, [&](Row weighted) {
        Row row = weighted.after(1);
        rows.add(row, {number(row, round_offset), weighted.weight() * number(row, copies_offset)});
    });
}

/// The derivations that follow from a change in copies, with all other inputs as they are now.
Derivations Recursion::step(Delta *frontier) {
    Derivations derived = new_rows();
    pg::in_context(round_context_, [&] {
        Bindings &bindings = evaluator_.bindings;
        pg::Vector<DeltaInput> changed = std::exchange(bindings.inputs, bindings.inputs.copy());
        for (DeltaInput &input : bindings.inputs)
            input.delta = nullptr;
        bindings.of(stage_).delta = frontier;
        add_steps(derived);
        bindings.inputs = changed;
    });
    frontier->release();
    MemoryContextReset(round_context_);
    return derived;
}

void Recursion::run(Derivations rows, Phase phase) {
    // The error makes the refresh run the query itself, which ends if only rows that it skips are on a cycle.
    constexpr int max_correlated_rounds = 2000;
    for (int rounds = 1;; rounds++) {
        if (stage_.fixpoint.is_correlated && rounds > max_correlated_rounds)
            ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                    errmsg("a correlated recursion took more than %d steps", max_correlated_rounds));
        Delta *frontier = pass(rows, phase);
        if (frontier->size() == 0)
            return frontier->release();
        rows = step(frontier);
    }
}

} // namespace

RowCounts fill_fixpoint(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator) {
    Recursion recursion(stage, locator, evaluator, nullptr);
    run_whole(current_rows(stage.input, evaluator.bindings), true, [&](Row row) {
        recursion.unsettled().add(row.after(1), {0, 1});
    });
    recursion.run(recursion.unsettled(), Phase::Restore);
    return recursion.counts();
}

RowCounts propagate_fixpoint(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta &output) {
    Recursion recursion(stage, locator, evaluator, &output);
    Derivations changes = recursion.new_rows();
    evaluator.run_changes(stage, stage.input, [&](Row row) { changes.add(row.after(1), {0, row.weight()}); });
    recursion.add_steps(changes);
    recursion.run(changes, Phase::Retract);
    recursion.run(recursion.unsettled(), Phase::Restore);
    return recursion.counts();
}

} // namespace trickle::engine
