#include "engine/verify.hpp"

#include "core/hash.hpp"
#include "engine/storage/arrangement.hpp"
#include "pg/fence.hpp"
#include "plan/dependencies/scan_order.hpp"
#include "plan/stages/block.hpp"
#include "engine/nearest/nearest.hpp"
#include "engine/keyed.hpp"
#include "plan/stages/calls.hpp"

extern "C" {
#include "catalog/pg_aggregate.h"
}

namespace trickle::engine {

namespace {

using Kind = plan::Stage::Kind;

/// Takes rows, and compares those that are added with those that are subtracted, in all but some columns.
class Tally {
  public:
    Tally(std::span<const pg::ColumnType> columns, const Bitmapset *ignored)
        : difference_(Delta::create(RowShape(columns), CurrentMemoryContext)), ignored_(pg::members(ignored)),
          row_(static_cast<int>(columns.size())) {}

    void add(Row row, int weight) const {
        row.copy_to(row_.values, row_.nulls, difference_->shape().size());
        for (int column : ignored_)
            if (column < difference_->shape().size())
                row_.nulls[column] = true;
        difference_->add(row_, weight);
    }

    RowCounts finish(const Target *target = nullptr) const {
        difference_->finish();
        RowCounts counts;
        Delta *followed = target ? target->followed(*difference_) : difference_;
        for (Delta::Cursor cursor(*followed); cursor.next();)
            (cursor.weight() > 0 ? counts.inserted : counts.deleted) += std::abs(cursor.weight());
        followed->release();
        return counts;
    }

  private:
    Delta *difference_;
    pg::Vector<int> ignored_;
    RowBuffer row_;
};

RowCounts compare(const Program &program, const Bitmapset *ignored) {
    Tally tally(program.circuit.root().columns.span(), ignored);
    run_whole(program.circuit.query, true, [&](Row row) { tally.add(row, 1); });
    auto subtract = [&](Row row) { tally.add(row, -1); };
    program.target ? program.target->scan(subtract) : scan_table(program.storage.back().table, subtract);
    return tally.finish(program.target);
}

/// A number for a stage's row that is the same however the stage came by it.
uint64 digest_of(const plan::Stage &stage, const RowShape &shape, const Bitmapset *free, Row given) {
    if (stage.kind == Kind::Tree && given.nulls[shape.size() - 1])
        return 0;
    RowBuffer row(shape.size());
    shape.normalize(given, row.values, row.nulls);
    if (stage.window.numbers_copies)
        row.nulls[plan::column_of(llast(stage.ordering.clauses))] = true;
    if (stage.kind == Kind::Fixpoint)
        row.nulls[shape.size() - 2] = true;

    // The other stages settle ties by their rows' values. These go by the order in which rows came, so of a list only
    // the characters count, and of anything else nothing.
    uint64 characters = 0;
    for (int column : pg::members(free)) {
        int result = column - stage.fold.keys.size();
        if (row.nulls[column] || (stage.kind != Kind::Keyed && stage.kind != Kind::Nearest &&
                                  (stage.kind != Kind::Tree || !stage.tree.results[result].aggregate)))
            continue;
        Oid output;
        bool is_long;
        getTypeOutputInfo(shape.type(column).type, &output, &is_long);
        if (is_long && (stage.kind == Kind::Tree ||
                        (stage.kind == Kind::Keyed && stage.keyed.query->hasAggs && column >= stage.keyed.keys.size())))
            for (const char &character : std::string_view(OidOutputFunctionCall(output, row.values[column])))
                characters += core::hash_bytes({&character, 1}, column);
        row.nulls[column] = true;
    }
    return core::hash_bytes(core::bytes_of(characters), shape.hash(row, pg::first_numbers(shape.size()).span()));
}

/// Whichever of its ties a keyed stage has picked, they must be rows of its input.
bool picks_from_input(const Program &program, const plan::Stage &stage) {
    std::span<Node *> outputs = pg::each<Node>(pg::outputs_of(stage.keyed.query));
    auto carried = std::ranges::find_if(outputs, [](Node *value) { return !IsA(value, Var); }) - outputs.begin();
    Bitmapset *unread = nullptr;
    for (int number : pg::members(stage.keyed.unread_columns))
        unread = bms_add_member(unread, number - 1);
    Tally tally(stage.keyed_input().columns.span().first(carried), unread);
    scan_table(program.storage[stage.keyed_input().number].table, [&](Row row) { tally.add(row, 1); });
    scan_table(program.storage[stage.number].table, [&](Row row) { tally.add(row, -1); });
    return tally.finish().deleted == 0;
}

bool picks_candidates(Program &program, const plan::Stage &stage) {
    int width = stage.columns.size() - 2;
    Tally tally(stage.columns.span().first(width), nullptr);
    run_whole(all_candidates(stage, Evaluator(program, Caution::Usual).bindings), false,
              [&](Row row) { tally.add(row, 1); });
    scan_table(program.storage[stage.number].table, [&](Row row) {
        if (DatumGetBool(row.values[width]))
            tally.add(row, -1);
    });
    return tally.finish().deleted == 0;
}

/// Leaves out the aggregates with an ORDER BY whose values are the same whichever way its ties are broken.
Bitmapset *with_ties_only(Program &program, const plan::Stage &stage, const Bitmapset *free) {
    RowShape shape(stage.columns.span());
    auto *balances = pg::make_array<uint64>(shape.size());
    Bitmapset *ordered = nullptr;
    for (bool is_reversed : {false, true}) {
        plan::Stage settled = stage;
        settled.keyed.query = pg::copy(stage.keyed.query);
        for (int column : pg::members(free)) {
            auto *aggregate = reinterpret_cast<Aggref *>(pg::nth(pg::outputs_of(settled.keyed.query), column));
            if (!IsA(aggregate, Aggref) || !aggregate->aggorder || aggregate->aggdistinct ||
                aggregate->aggkind != AGGKIND_NORMAL)
                continue;
            ordered = bms_add_member(ordered, column);
            auto number = static_cast<AttrNumber>(list_length(aggregate->args) + 1);
            TargetEntry *tiebreak =
                makeTargetEntry(pg::expr(plan::row_hash(plan::arguments_of(aggregate))), number, nullptr, true);
            aggregate->args = lappend(aggregate->args, tiebreak);
            List *clause = list_make1(pg::clause_for(pg::default_clause(INT8OID), tiebreak->ressortgroupref = number));
            aggregate->aggorder = list_concat(aggregate->aggorder, is_reversed ? plan::reversed(clause) : clause);
        }
        run_whole(keyed_rows(settled, Evaluator(program, Caution::Usual).bindings), false, [&](Row given) {
            RowBuffer row(shape.size());
            shape.normalize(given, row.values, row.nulls);
            for (int column : pg::members(ordered))
                balances[column] += shape.hash(row, {&column, 1}) * (is_reversed ? ~uint64{0} : 1);
        });
    }
    Bitmapset *left = bms_copy(free);
    for (int column : pg::members(ordered))
        left = balances[column] == 0 ? bms_del_member(left, column) : left;
    return left;
}

bool follows_from_input(Program &program, const plan::Stage &stage, const Bitmapset *free) {
    if (stage.kind == Kind::Clock || (program.target && &stage == &program.circuit.root()))
        return true;
    bool picks = stage.kind == Kind::Keyed && !stage.keyed.query->hasAggs;
    if (stage.kind == Kind::Keyed && !picks)
        free = with_ties_only(program, stage, free);
    RowShape shape(stage.columns.span());
    Oid table = program.storage[stage.number].table;
    uint64 balance = 0;
    auto add = [&](Row row) { balance += digest_of(stage, shape, free, row); };
    scan_table(table, [&](Row row) { balance -= digest_of(stage, shape, free, row); });
    // Some stages can only be evaluated into their tables, which is undone.
    ErrorData *error = pg::peek([&] {
        Run run(program);
        if (reads_itself(stage)) {
            run.fill(stage);
            scan_table(table, add);
        } else {
            run.evaluate(stage, false, add);
        }
        run.finish();
    });
    if (error)
        ReThrowError(error);
    return balance == 0 && (!picks || picks_from_input(program, stage)) &&
           (stage.kind != Kind::Nearest || picks_candidates(program, stage));
}

} // namespace

Difference verify(Program &program) {
    auto is_none = [](RowCounts counts) { return counts.inserted == 0 && counts.deleted == 0; };
    RowCounts rows = compare(program, nullptr);
    if (is_none(rows) || program.storage.size() != program.circuit.stages.size())
        return {rows, false};
    pg::Vector<plan::Freedom> freedom = plan::freedom_of(program.circuit);
    auto is_sound = [&](const plan::Stage *stage) {
        return follows_from_input(program, *stage, freedom[stage->number].own);
    };
    return {rows,
            (freedom.back().in_rows || (freedom.back().columns && is_none(compare(program, freedom.back().columns)))) &&
                std::ranges::all_of(program.circuit.stages, is_sound)};
}

} // namespace trickle::engine
