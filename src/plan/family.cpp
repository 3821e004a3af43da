#include "plan/family.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::plan {

bool reads_children(const RangeTblEntry *entry) {
    return entry->inh &&
           (entry->relkind == RELKIND_PARTITIONED_TABLE || find_inheritance_children(entry->relid, NoLock) != NIL);
}

pg::Vector<Oid> tables_of(Oid table, bool with_children) {
    pg::Vector<Oid> tables;
    for (Oid member :
         pg::oids(with_children ? find_all_inheritors(table, AccessShareLock, nullptr) : list_make1_oid(table)))
        if (get_rel_relkind(member) != RELKIND_PARTITIONED_TABLE)
            tables.push_back(member);
    std::ranges::sort(tables);
    return tables;
}

std::optional<pg::Vector<int>> columns_in(const Source &source, Oid table) {
    pg::Vector<int> columns = pg::members(source.columns);
    for (int &column : table == source.table ? pg::Vector<int>() : columns) {
        auto own = static_cast<AttrNumber>(column);
        AttrNumber other = get_attnum(table, get_attname(source.table, own, false));
        if (other == InvalidAttrNumber || get_atttype(table, other) != get_atttype(source.table, own))
            return std::nullopt;
        column = other;
    }
    return columns;
}

} // namespace trickle::plan
