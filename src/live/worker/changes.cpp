#include "live/worker/changes.hpp"

#include "pg/catalog/catalog.hpp"

namespace trickle::live {

namespace {

Arrivals no_arrivals(const plan::Source &source, std::span<const Form_pg_attribute> columns) {
    Relation table = table_open(source.table, NoLock);
    List *indexes = RelationGetIndexList(table);
    table_close(table, NoLock);
    pg::Vector<AttrNumber> indexed;
    for (Oid index : pg::oids(indexes))
        if (HeapTuple tuple = SearchSysCacheCopy1(INDEXRELID, index))
            indexed.append(std::span(pg::form_of<FormData_pg_index>(tuple).indkey.values,
                                     pg::form_of<FormData_pg_index>(tuple).indnkeyatts));
    Arrivals arrivals{source.table, source.with_children, {}};
    int position = 0;
    for (int column : pg::members(source.columns)) {
        if (auto number = static_cast<AttrNumber>(column); indexed.contains(number) || columns[position]->attbyval)
            arrivals.columns.push_back({number, position, {}});
        position++;
    }
    return arrivals;
}

} // namespace

void RecentChanges::clear() {
    MemoryContextReset(context_);
    sources_ = {};
    rows_ = bytes_ = 0;
}

void RecentChanges::add(const plan::Source &source, std::span<const Form_pg_attribute> columns, const Datum *values,
                        const bool *nulls) {
    if (rows_++; !is_complete())
        return;
    pg::in_context(context_, [&] {
        const Arrivals *own = arrivals(source.table, source.with_children);
        for (Arrivals::Column &column : (own ? *own : sources_.push_back(no_arrivals(source, columns))).columns) {
            int i = column.position;
            bytes_ +=
                nulls[i] ? 0 : static_cast<int64>(datumGetSize(values[i], columns[i]->attbyval, columns[i]->attlen));
            column.values.push_back(
                {nulls[i] || !is_complete() ? 0 : datumCopy(values[i], columns[i]->attbyval, columns[i]->attlen),
                 nulls[i]});
        }
    });
}

const Arrivals *RecentChanges::arrivals(Oid table, bool with_children) const {
    for (const Arrivals &each : sources_)
        if (each.table == table && each.with_children == with_children)
            return &each;
    return nullptr;
}

} // namespace trickle::live
