// A table with changes undone is its rows that no such change is about, and a delta with the others as they were.
// Rows are told apart by their hash. So the table keeps its indexes, and only what has changed is copied.
#include "table/rollups/rewind.hpp"

#include "pg/ddl/ddl.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/calls.hpp"

namespace trickle::table {

namespace {

/// Past this many changed rows, the table is copied whole.
constexpr int64 max_listed_rows = 100'000;

Node *is_among(Node *value, pg::ColumnType type, const pg::Vector<Datum> &items) {
    int16 length;
    bool by_value;
    char alignment;
    get_typlenbyvalalign(type.type, &length, &by_value, &alignment);
    auto *test = makeNode(ScalarArrayOpExpr);
    test->opno = pg::default_clause(type.type)->eqop;
    test->useOr = true;
    test->inputcollid = type.collation;
    test->args = list_make2(value, makeConst(get_array_type(type.type), -1, type.collation, -1,
                                             PointerGetDatum(construct_array(items.begin(), items.size(), type.type,
                                                                             length, by_value, alignment)),
                                             false, false));
    test->location = -1;
    return pg::node(test);
}

/// One of the captured columns that leads an index and has an operator of its own type; negative if none does.
int indexed_column(const plan::Source &source, const engine::RowShape &shape) {
    Relation table = table_open(source.table, AccessShareLock);
    List *indexes = RelationGetIndexList(table);
    table_close(table, NoLock);
    for (Oid index : pg::oids(indexes)) {
        int number = pg::form_of<FormData_pg_index>(SearchSysCacheCopy1(INDEXRELID, index)).indkey.values[0];
        int column = number > 0 ? bms_member_index(source.columns, number) : -1;
        if (Oid type = column < 0 ? InvalidOid : shape.type(column).type;
            column >= 0 && OidIsValid(get_array_type(type)) &&
            lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY)->btree_opintype == type)
            return column;
    }
    return -1;
}

class RewoundSource {
  public:
    RewoundSource(const Compiled &compiled, const plan::Source &source, const plan::Range &range, MemoryContext pool)
        : source_(source), range_(range), scale_(compiled.horizon->scale()),
          key_(captured_key(compiled.circuit(), source)), shape_(captured_types(source).span()), pool_(pool) {}

    /// The changed rows as they were, each with the number of its copy. Null if the range may see all the changes.
    engine::Delta *undo(const engine::Delta &excluded);
    /// Makes an entry for the table into one for its old rows. `index` is that of undo()'s result among the inputs.
    void replace(RangeTblEntry *entry, const pg::Vector<engine::DeltaInput> &inputs, int index) const;

  private:
    Query *present_rows() const;
    /// Notes which rows the delta is about, and returns the conditions on those columns that find them.
    List *list_rows(const engine::Delta &changed, const List *columns);

    const plan::Source &source_;
    const plan::Range &range_;
    plan::Scale scale_;
    Node *key_;
    engine::RowShape shape_;
    MemoryContext pool_;
    /// Empty if all rows count as changed.
    pg::Vector<Datum> hashes_;
};

Query *RewoundSource::present_rows() const {
    Query *query = engine::table_query(source_.table, pg::members(source_.columns).span());
    linitial_node(RangeTblEntry, query->rtable)->inh = source_.with_children;
    return query;
}

List *RewoundSource::list_rows(const engine::Delta &changed, const List *columns) {
    if (changed.size() > max_listed_rows || shape_.size() == 0)
        return NIL;
    int indexed = indexed_column(source_, shape_);
    pg::Vector<int> hashed = engine::whole_row(shape_.size());
    pg::Vector<Datum> values;
    for (engine::Delta::Cursor cursor(changed); cursor.next();) {
        hashes_.push_back(Int64GetDatum(shape_.hash(cursor.row(), hashed.span())));
        indexed = indexed >= 0 && cursor.row().nulls[indexed] ? -1 : indexed;
        if (indexed >= 0)
            values.push_back(castNode(Const, shape_.constant(indexed, cursor.row()))->constvalue);
    }
    List *conditions = list_make1(is_among(plan::row_hash(list_copy(columns)), {INT8OID}, hashes_));
    return indexed < 0 ? conditions
                       : lappend(conditions, is_among(pg::nth(columns, indexed), shape_.type(indexed), values));
}

engine::Delta *RewoundSource::undo(const engine::Delta &excluded) {
    int width = shape_.size();
    engine::Delta *changed = engine::Delta::create(shape_, pool_);
    excluded.each([&](engine::Row row, int64 weight) {
        plan::Cut below = {row.values[width], DatumGetBool(row.values[width + 1])};
        if (scale_.is_before(range_.from, below) && !(key_ && scale_.is_before(range_.to.value_or(below), below)))
            changed->add(row, -weight);
    });
    changed->finish();
    if (changed->size() == 0) {
        changed->release();
        return nullptr;
    }

    Query *present = present_rows();
    List *columns = pg::outputs_of(present), *conditions = list_rows(*changed, columns);
    present->jointree->quals =
        pg::all_of(list_concat(conditions, key_ ? scale_.conditions(plan::substitute(key_, columns), range_) : NIL));
    engine::Delta *old = engine::Delta::create(shape_, pool_);
    engine::run_whole(present, false, [&](engine::Row row) { old->add(row, 1); });
    changed->each([&](engine::Row row, int64 weight) { old->add(row, weight); });
    changed->release();
    old->finish();

    engine::Delta *copies = old->copies();
    old->release();
    return copies;
}

void RewoundSource::replace(RangeTblEntry *entry, const pg::Vector<engine::DeltaInput> &inputs, int index) const {
    constexpr pg::ColumnType weight{INT8OID};
    Query *now = present_rows(), *before = pg::make_select();
    List *present = lcons(pg::int8_const(0), pg::outputs_of(now));
    now->targetList = NIL;
    pg::add_from(before, engine::delta_entry(inputs, index));
    for (int number = 1; Node * column : pg::each<Node>(present)) {
        pg::add_output(now, column);
        pg::add_output(before, pg::ColumnType::of(column).var(1, number++));
    }
    Query *rows = pg::select_from(hashes_.empty() ? before : pg::union_all({now, before}));
    List *captured = list_delete_first(plan::vars_for(pg::types_of(present).span()));
    if (!hashes_.empty()) {
        engine::mark_as_old_state(linitial_node(RangeTblEntry, rows->rtable), index);
        rows->jointree->quals =
            pg::any_of(list_make2(plan::less_than(pg::int8_const(0), weight.var(1, 1)),
                                  make_notclause(pg::expr(is_among(plan::row_hash(captured), weight, hashes_)))));
    }

    // As for a view, it has all the table's columns. The query uses none but the captured ones.
    Relation table = table_open(source_.table, NoLock);
    List *outputs = NIL;
    for (int i = 0; i < RelationGetNumberOfAttributes(table); i++) {
        Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), i);
        int place = bms_member_index(source_.columns, column->attnum);
        outputs = lappend(outputs, place >= 0 ? pg::nth(captured, place)
                                              : (column->attisdropped ? weight : pg::ColumnType::of(column)).null());
    }
    for (AttrNumber number = 1; Node * output : pg::each<Node>(outputs)) {
        Node *computed = pg::virtual_column_expression(table, number++);
        pg::add_output(rows, computed ? plan::substitute(computed, outputs) : output);
    }
    table_close(table, NoLock);
    entry->rtekind = RTE_SUBQUERY;
    entry->subquery = rows;
    entry->inh = false;
    // The server applies a policy only to an entry that it does not flatten.
    entry->security_barrier = entry->securityQuals != NIL;
}

} // namespace

void evaluate_range(const Compiled &compiled, const plan::Range &range, const Timeline *timeline, engine::RowSink sink,
                    bool is_careful) {
    MemoryContext context = pg::make_context("trickle range"), outer = MemoryContextSwitchTo(context);
    const plan::Circuit &circuit = compiled.circuit();
    Node *key = compiled.horizon->key;
    Query *query = is_careful ? plan::filter_whole(circuit.undivided, key, range)
                              : plan::divide(circuit.undivided, key, range).query;
    pg::Vector<RangeTblEntry *> entries;
    pg::each_node(query, [&](Node *node, int) {
        if (IsA(node, RangeTblEntry) && castNode(RangeTblEntry, node)->rtekind == RTE_RELATION)
            entries.intern(castNode(RangeTblEntry, node));
    });
    pg::Vector<engine::DeltaInput> inputs;
    for (int i = 0; timeline && i < circuit.sources.size(); i++) {
        const plan::Source &source = circuit.sources[i];
        RewoundSource rewound(compiled, source, range, context);
        engine::Delta *old = timeline->excluded[i] ? rewound.undo(*timeline->excluded[i]) : nullptr;
        if (old == nullptr)
            continue;
        inputs.push_back({old, source.table, source.with_children, pg::members(source.columns)});
        for (RangeTblEntry *entry : entries)
            if (entry->relid == source.table && entry->rtekind == RTE_RELATION &&
                plan::reads_children(entry) == source.with_children)
                rewound.replace(entry, inputs, inputs.size() - 1);
    }
    if (inputs.empty())
        engine::run_whole(query, true, sink);
    else
        engine::run_with_deltas(engine::plan_with_deltas(query, inputs), inputs, sink);
    for (const engine::DeltaInput &input : inputs)
        input.delta->release();
    MemoryContextSwitchTo(outer);
    MemoryContextDelete(context);
}

} // namespace trickle::table
