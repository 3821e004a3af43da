// Delete and rederive, with counts in the place of a backward search.
//
// Each distinct row is stored with its *copies*, which is how often it is in the result, and its *derivations*:
// how often the first term, and the step from the stored copies, produce it. At rest the two are equal, or under
// UNION the copies are one. A change takes three phases:
//
//   1. Count the derivations that changed inputs add and take away.
//   2. Retract every row that lost one, and all that follows from it. Its count alone would not do, since rows on a
//      cycle support each other.
//   3. Restore the rows that still have derivations, add the new ones, and step from those until nothing changes.
#include "engine/fixpoint.hpp"

#include "engine/storage/apply.hpp"
#include "engine/storage/key_hash.hpp"
#include "engine/joins/render.hpp"
#include "pg/session/snapshots.hpp"

namespace trickle::engine {

namespace {

enum class Phase { Count, Retract, Restore };

class Recursion {
  public:
    /// `output` may be null.
    Recursion(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta *output);

    Delta *new_rows() const { return Delta::create(shape_, evaluator_.pool()); }
    /// Each releases the delta that it is given. With `is_counted`, its weights are derivations gained.
    void count(Delta *derivations) { step(pass(derivations, true, Phase::Count))->release(); }
    void run(Delta *rows, bool is_counted, Phase phase);
    /// The rows that the first two phases have come across.
    Delta *take_touched() { return std::exchange(touched_, nullptr); }
    RowCounts counts() const { return counts_; }

  private:
    struct Pass {
        Phase phase;
        Writer writer;
        Lookup lookup;
        /// The change in copies, to step from.
        Delta *frontier;
        /// Rows that may now stand in for an equal one that has gone.
        Delta *stand_ins;
    };

    Delta *pass(Delta *rows, bool is_counted, Phase phase);
    void visit_all(Delta *rows, bool is_counted, Pass &pass);
    void visit(Row row, int64 gained, Pass &pass);
    bool defers_to_equal(Row row, bool can_stand_in, Pass &pass);
    Delta *step(Delta *frontier);
    int64 number(Row stored, int offset) const { return DatumGetInt64(stored.values[width_ + offset]); }

    enum { copies_offset, hash_offset, derivations_offset };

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
    Delta *touched_;
    MemoryContext round_context_ = pg::make_context("trickle recursion");
    RowCounts counts_;
};

Recursion::Recursion(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta *output)
    : stage_(stage), locator_(locator), evaluator_(evaluator), output_(output), width_(stage.columns.size() - 1),
      shape_(stage.columns.span().first(width_)), stage_shape_(stage.columns.span()),
      all_columns_(pg::first_numbers(width_)), is_union_(!stage.fixpoint.distinct.empty()), row_(width_ + 3),
      touched_(new_rows()) {
    if (is_union_ && !std::ranges::all_of(stage.columns.span(), pg::equal_means_identical))
        lookalikes_.emplace(stage.columns.span().first(width_), stage.fixpoint.distinct.span());
}

/// Whether an equal row is in the result. If none is and this one cannot be, it offers the place to another.
bool Recursion::defers_to_equal(Row row, bool can_stand_in, Pass &pass) {
    pass.lookup.start(row_);
    while (TupleTableSlot *slot = pass.lookup.next()) {
        Row other = Row::of(slot);
        if (!lookalikes_ || !lookalikes_->same(other, row) || shape_.same(other, row))
            continue;
        if (number(other, copies_offset) > 0)
            return true;
        if (!can_stand_in)
            pass.stand_ins->add(other, 1);
    }
    return false;
}

void Recursion::visit(Row row, int64 gained, Pass &pass) {
    row.copy_to(row_.values, row_.nulls, width_);
    row_.set(width_ + hash_offset,
             Int64GetDatum(lookalikes_ ? lookalikes_->hash(row) : shape_.hash(row, all_columns_.span())));
    auto find = [&] {
        pass.lookup.start(row_);
        TupleTableSlot *slot = pass.lookup.next();
        while (slot && !shape_.same(Row::of(slot), row))
            slot = pass.lookup.next();
        return slot;
    };
    TupleTableSlot *stored = find();
    int64 old_copies = stored ? number(Row::of(stored), copies_offset) : 0;
    int64 derivations = (stored ? number(Row::of(stored), derivations_offset) : 0) + gained;
    if (derivations < 0)
        raise_diverged(pass.writer.table());

    int64 copies = pass.phase == Phase::Count     ? old_copies
                   : pass.phase == Phase::Retract ? 0
                   : is_union_                    ? derivations > 0
                                                  : derivations;
    if (pass.phase == Phase::Restore && lookalikes_ && old_copies == 0) {
        copies = defers_to_equal(row, derivations > 0, pass) ? 0 : copies;
        stored = find();
    }
    if (pass.phase != Phase::Restore)
        touched_->add(row, 1);
    bool is_kept = derivations > 0 || copies > 0;
    if (gained == 0 && copies == old_copies && is_kept == (stored != nullptr))
        return;

    row_.set(width_ + copies_offset, Int64GetDatum(1));
    if (copies != old_copies)
        pass.frontier->add(row_, copies - old_copies);
    row_.set(width_ + copies_offset, Int64GetDatum(copies));
    row_.set(width_ + derivations_offset, Int64GetDatum(derivations));
    if (output_ && stored)
        output_->add(Row::of(stored), -1);
    if (output_ && is_kept)
        output_->add(row_, 1);
    pass.writer.replace(stored, is_kept ? std::optional<Row>(row_) : std::nullopt);
    // An equal row later in this pass must see it.
    if (lookalikes_)
        pg::see_own_writes();
}

void Recursion::visit_all(Delta *rows, bool is_counted, Pass &pass) {
    MemoryContext row_context = pg::make_context("trickle row");
    rows->finish();
    for (Delta::Cursor cursor(*rows); cursor.next(); MemoryContextReset(row_context))
        pg::in_context(row_context, [&] { visit(cursor.row(), is_counted ? cursor.weight() : 0, pass); });
    rows->release();
}

Delta *Recursion::pass(Delta *rows, bool is_counted, Phase phase) {
    return pg::in_context(round_context_, [&] {
        Writer writer(locator_.table);
        Pass pass{phase, writer, Lookup(locator_, writer), Delta::create(stage_shape_, evaluator_.pool()), new_rows()};
        visit_all(rows, is_counted, pass);
        visit_all(std::exchange(pass.stand_ins, new_rows()), false, pass);
        pass.stand_ins->release();
        pass.lookup.end();
        counts_ += pass.writer.finish();
        pass.frontier->finish();
        return pass.frontier;
    });
}

/// The derivations that follow from a change in copies, with all other inputs as they are now.
Delta *Recursion::step(Delta *frontier) {
    Delta *derived = new_rows();
    pg::in_context(round_context_, [&] {
        Bindings &bindings = evaluator_.bindings;
        pg::Vector<DeltaInput> changed = std::exchange(bindings.inputs, bindings.inputs.copy());
        for (DeltaInput &input : bindings.inputs)
            input.delta = nullptr;
        bindings.of(stage_).delta = frontier;
        evaluator_.run_changes(stage_, stage_.fixpoint.step, [&](Row row) { derived->add_weighted(row); });
        bindings.inputs = changed;
    });
    frontier->release();
    MemoryContextReset(round_context_);
    return derived;
}

void Recursion::run(Delta *rows, bool is_counted, Phase phase) {
    // The error makes the refresh run the query itself, which ends if only rows that it skips are on a cycle.
    constexpr int max_correlated_rounds = 2000;
    int rounds = 0;
    for (bool is_last = false; !is_last; is_counted = true) {
        if (stage_.fixpoint.is_correlated && ++rounds > max_correlated_rounds)
            ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
                    errmsg("a correlated recursion took more than %d steps", max_correlated_rounds));
        Delta *frontier = pass(rows, is_counted, phase);
        is_last = frontier->size() == 0;
        rows = step(frontier);
    }
    rows->release();
}

} // namespace

RowCounts fill_fixpoint(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator) {
    Recursion recursion(stage, locator, evaluator, nullptr);
    Delta *first = recursion.take_touched();
    run_whole(current_rows(stage.input, evaluator.bindings), true, [&](Row row) { first->add(row.after(1), 1); });
    recursion.run(first, true, Phase::Restore);
    return recursion.counts();
}

RowCounts propagate_fixpoint(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta &output) {
    // Derivations are told apart by their parents, or one that a row loses would cancel against one that it gains.
    int width = stage.columns.size() - 1;
    Delta *by_parent = evaluator.new_delta(stage.columns.span());
    RowBuffer derivation(width + 1);
    auto add = [&](Row row, Datum parent, int64 parent_copies) {
        row.after(1).copy_to(derivation.values, derivation.nulls, width);
        derivation.set(width, parent);
        by_parent->add(derivation, row.weight() * parent_copies);
    };
    evaluator.run_changes(stage, stage.input, [&](Row row) { add(row, 0, 1); });
    evaluator.run_changes(stage, stage.fixpoint.step,
                          [&](Row row) { add(row, row.values[width + 2], DatumGetInt64(row.values[width + 1])); });
    by_parent->finish();

    Recursion recursion(stage, locator, evaluator, &output);
    Delta *gained = recursion.new_rows(), *losers = recursion.new_rows();
    MemoryContext row_context = pg::make_context("trickle row");
    for (Delta::Cursor cursor(*by_parent); cursor.next(); MemoryContextReset(row_context))
        pg::in_context(row_context, [&] {
            gained->add(cursor.row(), cursor.weight());
            if (cursor.weight() < 0)
                losers->add(cursor.row(), 1);
        });
    by_parent->release();
    recursion.count(gained);
    recursion.run(losers, false, Phase::Retract);
    recursion.run(recursion.take_touched(), false, Phase::Restore);
    return recursion.counts();
}

} // namespace trickle::engine
