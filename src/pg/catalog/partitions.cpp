#include "pg/catalog/partitions.hpp"

extern "C" {
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "utils/partcache.h"
}

namespace trickle::pg {

namespace {

Oid partition_for(Relation parent, std::span<const NamedValue> values) {
    PartitionKey key = RelationGetPartitionKey(parent);
    Vector<Datum> datums;
    for (AttrNumber number : std::span(key->partattrs, key->partnatts)) {
        // An expression has no number.
        std::string_view name = number > 0 ? NameStr(*attnumAttName(parent, number)) : "";
        auto known = std::ranges::find(values, name, &NamedValue::column);
        if (known == values.end())
            return InvalidOid;
        datums.push_back(known->value);
    }
    PartitionDesc partitions = RelationGetPartitionDesc(parent, false);
    if (partitions->nparts == 0)
        return InvalidOid;
    PartitionBoundInfo bounds = partitions->boundinfo;
    bool is_equal = false;
    int index = -1;
    if (key->strategy == PARTITION_STRATEGY_HASH) {
        uint64 hash = compute_partition_hash_value(key->partnatts, key->partsupfunc, key->partcollation, datums.begin(),
                                                   make_array<bool>(key->partnatts));
        index = bounds->indexes[hash % bounds->nindexes];
    } else if (key->strategy == PARTITION_STRATEGY_LIST) {
        int bound = partition_list_bsearch(key->partsupfunc, key->partcollation, bounds, datums[0], &is_equal);
        index = is_equal ? bounds->indexes[bound] : -1;
    } else {
        int lower = partition_range_datum_bsearch(key->partsupfunc, key->partcollation, bounds, key->partnatts,
                                                  datums.begin(), &is_equal);
        index = bounds->indexes[lower + 1];
    }
    index = index < 0 ? bounds->default_index : index;
    return index < 0 ? InvalidOid : partitions->oids[index];
}

} // namespace

Oid leaf_for(Oid table, std::span<const NamedValue> values) {
    while (get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE) {
        Relation parent = table_open(table, AccessShareLock);
        table = partition_for(parent, values);
        table_close(parent, AccessShareLock);
    }
    return table;
}

} // namespace trickle::pg
