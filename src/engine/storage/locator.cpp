#include "engine/storage/locator.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/session/roles.hpp"
#include "pg/values/values.hpp"
#include "plan/stages/calls.hpp"

namespace trickle::engine {

namespace {

/// Calls `visit(index)` for each B-tree that holds all the table's rows.
template <class Visit>
void each_btree(Oid table_oid, Visit visit) {
    Relation table = table_open(table_oid, AccessShareLock);
    for (Oid index_oid : pg::oids(RelationGetIndexList(table))) {
        Relation index = index_open(index_oid, AccessShareLock);
        if (index->rd_index->indisvalid && index->rd_rel->relam == BTREE_AM_OID && !pg::is_partial(index))
            visit(index);
        index_close(index, NoLock);
    }
    table_close(table, NoLock);
}

pg::Vector<Form_pg_attribute> columns_of(Oid table, const pg::Vector<int> &columns) {
    pg::Vector<Form_pg_attribute> live = pg::live_columns(table), chosen;
    for (int column : columns)
        chosen.push_back(live[column]);
    return chosen;
}

/// The call that the index is on, if it is one of row_hash() and nothing else.
const FuncExpr *hash_call(Relation index) {
    // RelationGetIndexExpressions() simplifies them, which would call users' functions as whatever role is current.
    bool is_null;
    Datum stored = SysCacheGetAttr(INDEXRELID, index->rd_indextuple, Anum_pg_index_indexprs, &is_null);
    if (index->rd_index->indnkeyatts != 1 || is_null)
        return nullptr;
    const auto *expressions = static_cast<List *>(stringToNode(TextDatumGetCString(stored)));
    if (!is_funcclause(linitial(expressions)))
        return nullptr;
    const auto *call = linitial_node(FuncExpr, expressions);
    return call->funcid == plan::row_hash_function() ? call : nullptr;
}

bool is_on_hash_of(Relation index, const pg::Vector<Form_pg_attribute> &columns) {
    const FuncExpr *call = hash_call(index);
    std::span<Var *> arguments = pg::each<Var>(call ? call->args : NIL);
    return call && std::equal(arguments.begin(), arguments.end(), columns.begin(), columns.end(),
                              [](const Var *var, Form_pg_attribute column) {
                                  return IsA(var, Var) && var->varattno == column->attnum;
                              });
}

bool is_on(Relation index, const pg::Vector<Form_pg_attribute> &columns) {
    if (index->rd_index->indnkeyatts != columns.size())
        return false;
    for (int i = 0; i < columns.size(); i++)
        if (index->rd_index->indkey.values[i] != columns[i]->attnum ||
            index->rd_indcollation[i] != columns[i]->attcollation ||
            index->rd_opfamily[i] != lookup_type_cache(columns[i]->atttypid, TYPECACHE_BTREE_OPFAMILY)->btree_opf)
            return false;
    return true;
}

} // namespace

pg::Vector<int> whole_row(int column_count) {
    return pg::first_numbers(std::min(column_count, FUNC_MAX_ARGS));
}

std::optional<Locator> find_locator(Oid table, const pg::Vector<int> &columns) {
    // With nothing to tell the rows apart, the table is scanned.
    if (columns.empty())
        return Locator{table};
    pg::Vector<Form_pg_attribute> wanted = columns_of(table, columns);
    bool are_not_null =
        std::all_of(wanted.begin(), wanted.end(), [](Form_pg_attribute column) { return column->attnotnull; });
    std::optional<Locator> found;
    each_btree(table, [&](Relation index) {
        if (are_not_null && is_on(index, wanted) && (!found || index->rd_index->indisprimary))
            found = Locator{table, RelationGetRelid(index), columns, false};
        else if (!found && is_on_hash_of(index, wanted))
            found = Locator{table, RelationGetRelid(index), columns, true};
    });
    return found;
}

pg::Vector<Locator> unique_keys(Relation table) {
    pg::Vector<Locator> keys;
    TupleDesc columns = RelationGetDescr(table);
    each_btree(RelationGetRelid(table), [&](Relation index) {
        std::span<const int16> numbers(&index->rd_index->indkey.values[0], index->rd_index->indnkeyatts);
        if (!index->rd_index->indisunique || std::ranges::count(numbers, InvalidAttrNumber) > 0)
            return;
        Locator key{RelationGetRelid(table), RelationGetRelid(index)};
        for (int16 number : numbers) {
            int &column = key.columns.push_back(0);
            for (int i = 0; i < number - 1; i++)
                column += !TupleDescAttr(columns, i)->attisdropped;
        }
        keys.insert(index->rd_index->indisprimary ? 0 : keys.size(), key);
    });
    return keys;
}

pg::Vector<Oid> hash_indexes(Oid table) {
    pg::Vector<Oid> indexes;
    each_btree(table, [&](Relation index) {
        if (hash_call(index))
            indexes.push_back(RelationGetRelid(index));
    });
    return indexes;
}

const char *column_list(Oid table, const pg::Vector<int> &columns) {
    return pg::joined(columns_of(table, columns),
                      [](Form_pg_attribute column) { return quote_identifier(NameStr(column->attname)); });
}

Oid create_hash_index(Oid table, const pg::Vector<int> &columns) {
    pg::Vector<Oid> before = hash_indexes(table);
    pg::run_as_extension_owner([&] {
        pg::run_sql("CREATE INDEX ON %s (trickle.row_hash(%s))", pg::qualified_name(table),
                    column_list(table, columns));
    });
    return *std::ranges::find_if(hash_indexes(table).span(), [&](Oid index) { return !before.contains(index); });
}

Lookup::Lookup(const Locator &locator, Relation table) : locator_(locator), slot_(table_slot_create(table, nullptr)) {
    if (!OidIsValid(locator.index)) {
        whole_scan_ = table_beginscan(table, GetActiveSnapshot(), 0, nullptr);
        return;
    }
    index_ = index_open(locator.index, AccessShareLock);
    for (AttrNumber i = 0; i < index_->rd_index->indnkeyatts; i++) {
        Oid type = index_->rd_opcintype[i];
        Oid equality = get_opcode(get_opfamily_member(index_->rd_opfamily[i], type, type, BTEqualStrategyNumber));
        ScanKeyEntryInitialize(&keys_.push_back({}), 0, static_cast<AttrNumber>(i + 1), BTEqualStrategyNumber,
                               InvalidOid, index_->rd_indcollation[i], equality, 0);
    }
    scan_ = pg::begin_index_scan(table, index_, GetActiveSnapshot(), keys_.size());
}

void Lookup::start(Row row, int64 hash) {
    // A scan allocates as it goes, and must keep that beyond the caller's row.
    MemoryContext outer = MemoryContextSwitchTo(slot_->tts_mcxt);
    for (int i = 0; i < keys_.size(); i++) {
        int column = locator_.columns[i];
        keys_[i].sk_argument = locator_.is_hashed ? Int64GetDatum(hash) : row.values[column];
        keys_[i].sk_flags = !locator_.is_hashed && row.nulls[column] ? SK_ISNULL : 0;
    }
    if (scan_)
        index_rescan(scan_, keys_.begin(), keys_.size(), nullptr, 0);
    else
        table_rescan(whole_scan_, nullptr);
    MemoryContextSwitchTo(outer);
}

TupleTableSlot *Lookup::next() {
    CHECK_FOR_INTERRUPTS();
    bool found = pg::in_context(slot_->tts_mcxt, [&] {
        // An old transaction keeps every version of a row from being removed, and the newest tends to come last.
        return scan_ ? index_getnext_slot(scan_, BackwardScanDirection, slot_)
                     : table_scan_getnextslot(whole_scan_, ForwardScanDirection, slot_);
    });
    return found ? slot_ : nullptr;
}

void Lookup::end() {
    ExecDropSingleTupleTableSlot(slot_);
    if (whole_scan_) {
        table_endscan(whole_scan_);
        return;
    }
    index_endscan(scan_);
    index_close(index_, NoLock);
}

} // namespace trickle::engine
