// trickle.rewrite_history(), the one call that changes frozen rows.
#include "audit/audit.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "pg/session/snapshots.hpp"
#include "pgq/analyze.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/stages/block.hpp"
#include "table/arguments.hpp"
#include "table/immediate/maintenance.hpp"
#include "table/refresh/refresh.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/rewind.hpp"
#include "table/rollups/target.hpp"
#include "table/refresh/upstream.hpp"

extern "C" {
#include "parser/parse_coerce.h"
}

namespace trickle::table {

namespace {

/// The user's SELECT, with its columns cast as an INSERT would cast them.
Query *rows_for(Oid table, const char *text) {
    Query *given = pgq::analyze(text).query;
    if (given == nullptr)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("the argument \"rows\" must be a single SELECT"),
                errhint("Pass one SELECT, TABLE or VALUES statement, without INTO."));
    plan::refuse_unless_read_only(given);
    NamedColumns columns = NamedColumns::of(table);
    pg::Vector<pg::ColumnType> types = pg::types_of(pg::outputs_of(given));
    if (types.size() != columns.types.size())
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                errmsg("the rows have %d columns, but stream table \"%s\" has %d", types.size(), get_rel_name(table),
                       columns.types.size()),
                errhint("Select these, in this order: %s.", pg::joined(columns.names)));
    Query *query = pg::select_from(plan::expand_views(given));
    for (int i = 0; i < types.size(); i++) {
        // A bare literal or NULL has become text by now.
        Node *value = coerce_to_target_type(
            nullptr, types[i].var(1, i + 1), types[i].type, columns.types[i].type, columns.types[i].typmod,
            types[i].type == TEXTOID ? COERCION_PLPGSQL : COERCION_ASSIGNMENT, COERCE_IMPLICIT_CAST, -1);
        if (value == nullptr)
            ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
                    errmsg("column \"%s\" is of type %s, but the rows have %s", columns.names[i],
                           format_type_be(columns.types[i].type), format_type_be(types[i].type)),
                    errhint("Cast it. Columns are matched by their order."));
        pg::add_output(query, value);
    }
    return query;
}

class Rewriter {
  public:
    Rewriter(Compiled &compiled, Node *condition)
        : compiled_(compiled), horizon_(*compiled.horizon), scale_(horizon_.scale()), condition_(condition),
          rollup_(get_rollup(compiled.definition.table)), pool_(pg::make_context("trickle deltas")),
          change_(engine::Delta::create(engine::RowShape(columns()), pool_)) {}

    /// With no `rows`, it takes those of the table's query.
    engine::RowCounts run(const Query *rows, bool may_empty);

  private:
    std::span<const pg::ColumnType> columns() const { return compiled_.circuit().root().columns.span(); }
    /// The frozen keys that the condition may hold for.
    plan::Range range() const;
    void refuse_to_empty_keys(engine::Delta &old_keys, engine::Delta &new_keys) const;
    bool covers(const StoredRange &stored) const;

    Compiled &compiled_;
    const Horizon &horizon_;
    plan::Scale scale_;
    Node *condition_;
    Rollup rollup_;
    MemoryContext pool_;
    engine::Delta *change_;
};

plan::Range Rewriter::range() const {
    plan::Cut from = {}, to = rollup_.boundary.in(scale_);
    for (Node *term : pg::each<Node>(plan::add_conditions(NIL, condition_))) {
        std::optional<Horizon> test = Horizon::in(term);
        if (!test || !equal(test->key, horizon_.key))
            continue;
        auto cut = [&](bool is_past) {
            Horizon below = {test->key, test->bound,
                             static_cast<int16>(is_past ? BTLessEqualStrategyNumber : BTLessStrategyNumber)};
            return Boundary(below).at(GetCurrentTransactionStartTimestamp());
        };
        if (test->strategy >= BTEqualStrategyNumber)
            from = scale_.greatest(from, cut(test->strategy == BTGreaterStrategyNumber));
        if (test->strategy <= BTEqualStrategyNumber)
            to = scale_.least(to, cut(test->strategy != BTLessStrategyNumber));
    }
    return {from, to};
}

/// Such a key has most likely lost its sources. It releases the two counts of rows by key.
void Rewriter::refuse_to_empty_keys(engine::Delta &old_keys, engine::Delta &new_keys) const {
    engine::Delta *balance = engine::Delta::create(old_keys.shape(), pool_);
    for (engine::Delta *keys : {&old_keys, &new_keys}) {
        keys->finish();
        keys->each([&](engine::Row key, int64) { balance->add(key, keys == &old_keys ? 1 : -1); });
        keys->release();
    }
    balance->finish();
    balance->each([&](engine::Row key, int64 weight) {
        if (weight > 0)
            ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
                    errmsg("the rewrite would empty a range of stream table \"%s\"", get_rel_name(rollup_.table)),
                    errdetail("Its query no longer gives any row where %s is %s.", rollup_.key,
                              portable_value(key.values[0], scale_.type().type)),
                    errhint("Narrow the condition to what the sources still have. To delete those rows, give the "
                            "table's name as confirm."));
    });
    balance->release();
}

/// By its ends, so only for a condition that gives a range of the key itself.
bool Rewriter::covers(const StoredRange &stored) const {
    auto is_of_key = [&](Node *term) {
        std::optional<Horizon> test = Horizon::in(term);
        return test ? equal(test->key, horizon_.key) : equal(term, pg::bool_const(true));
    };
    if (stored.is_empty() || !std::ranges::all_of(pg::each<Node>(plan::add_conditions(NIL, condition_)), is_of_key))
        return false;
    plan::Range own = range();
    return !scale_.is_before(stored.from.in(scale_), own.from) &&
           !scale_.is_before(own.to.value_or(plan::Cut{}), stored.to.in(scale_));
}

engine::RowCounts Rewriter::run(const Query *rows, bool may_empty) {
    const Definition &definition = compiled_.definition;
    pg::ColumnType key_type = scale_.type();
    engine::Delta *given = engine::Delta::create(change_->shape(), pool_);
    if (rows)
        engine::run_whole(rows, false, [&](engine::Row row) { given->add(row, 1); });
    given->finish();

    engine::RowCounts counts;
    run_as_table(definition, [&] {
        hide_session(compiled_);
        plan::Range keys = range();
        pg::Formula is_wanted(pg::all_of(list_make2(scale_.condition(horizon_.key, keys), condition_)), columns());
        pg::Formula key_of(horizon_.key, columns());
        engine::Delta *old_keys = engine::Delta::create(engine::RowShape({&key_type, 1}), pool_),
                      *new_keys = engine::Delta::create(old_keys->shape(), pool_);
        auto add = [&](engine::Row row, int64 weight) {
            if (!is_wanted.holds(row.values, row.nulls))
                return;
            change_->add(row, weight);
            if (Datum key = key_of(row.values, row.nulls).value_or(0); !may_empty)
                (weight < 0 ? old_keys : new_keys)->add({&key, std::array{false}.data()}, 1);
        };
        scan_range(compiled_, keys, [&](engine::Row row) { add(row, -1); });
        given->each(add);
        if (rows == nullptr)
            evaluate_range(compiled_, keys, nullptr, [&](engine::Row row) { add(row, 1); });
        refuse_to_empty_keys(*old_keys, *new_keys);
        change_->finish();
        counts = compiled_.program.target->write(*change_);

        if (covers(rollup_.doubt))
            rollup_.doubt = {};
        for (auto [range, count] :
             {std::pair(&rollup_.inserted, &rollup_.late_inserts), std::pair(&rollup_.deleted, &rollup_.late_deletes)})
            if (covers(*range))
                std::tie(*range, *count) = std::pair(StoredRange(), 0);
        store_rollup(rollup_);
    });
    given->release();
    change_->release();
    return counts;
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_rewrite_history) {
    enum { stream_table, condition, rows, confirm };
    require_writable("rewrite_history()");
    Arguments arguments(fcinfo);
    Oid table = arguments.own_stream_table(stream_table);
    audit::record(fcinfo);
    lock_with_upstream(table);
    if (!get_definition(table).frozen)
        ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
                errmsg("stream table \"%s\" has no frozen rows", get_rel_name(table)),
                errhint("Give it the argument frozen, with trickle.alter_stream_table()."));
    struct Call {
        Node *condition;
        const Query *rows;
        bool may_empty;
        engine::RowCounts counts = {};
    } call = {parse_condition(arguments.string(condition), NamedColumns::of(table)),
              arguments.has(rows) ? rows_for(table, arguments.string(rows)) : nullptr,
              arguments.confirms(confirm, table) || arguments.has(rows)};
    close_history(
        table,
        [](Compiled &compiled, void *argument) {
            auto &given = *static_cast<Call *>(argument);
            return given.counts = Rewriter(compiled, given.condition).run(given.rows, given.may_empty);
        },
        &call);
    maintain_immediate_tables();
    return pg::result_row(fcinfo, {Int64GetDatum(call.counts.inserted), Int64GetDatum(call.counts.deleted)});
}

} // namespace trickle::table
