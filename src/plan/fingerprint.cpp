#include "plan/fingerprint.hpp"

#include "core/hash.hpp"
#include "pg/values.hpp"
#include "plan/purity.hpp"
#include "plan/types.hpp"

extern "C" {
#include "catalog/pg_enum.h"
#include "utils/catcache.h"
}

namespace trickle::plan {

namespace {

bool add_function(Oid function, void *argument) {
    HeapTuple tuple = function >= FirstNormalObjectId ? SearchSysCache1(PROCOID, ObjectIdGetDatum(function)) : nullptr;
    if (tuple == nullptr)
        return false;
    auto *digest = static_cast<core::Digest *>(argument);
    const auto *form = reinterpret_cast<Form_pg_proc>(GETSTRUCT(tuple));
    for (uint64 property : std::initializer_list<uint64>{form->prolang, form->proisstrict, form->prosecdef})
        digest->add(property);
    for (AttrNumber column : {Anum_pg_proc_prosrc, Anum_pg_proc_probin, Anum_pg_proc_prosqlbody, Anum_pg_proc_proconfig,
                              Anum_pg_proc_proargdefaults}) {
        bool is_null;
        Datum value = SysCacheGetAttr(PROCOID, tuple, column, &is_null);
        digest->add(is_null ? std::string_view() : pg::payload(value));
    }
    ReleaseSysCache(tuple);
    return false;
}

void add_relation(core::Digest &digest, Oid oid) {
    Relation relation = relation_open(oid, AccessShareLock);
    if (relation->rd_rel->relkind == RELKIND_VIEW)
        digest.add(nodeToString(get_view_query(relation)));
    TupleDesc columns = RelationGetDescr(relation);
    for (AttrNumber column = 1; column <= columns->natts; column++)
        if (Node *expression = pg::virtual_column_expression(relation, column))
            digest.add(nodeToString(expression));
    relation_close(relation, NoLock);
}

void add_type(core::Digest &digest, Oid type, bool with_names) {
    if (get_typtype(type) == TYPTYPE_COMPOSITE) {
        TupleDesc fields = lookup_rowtype_tupdesc_copy(type, -1);
        for (int i = 0; i < fields->natts; i++) {
            digest.add(TupleDescAttr(fields, i)->atttypid);
            digest.add(with_names ? NameStr(TupleDescAttr(fields, i)->attname) : "");
        }
    } else if (with_names && type_is_enum(type)) {
        CatCList *labels = SearchSysCacheList1(ENUMTYPOIDNAME, ObjectIdGetDatum(type));
        uint64 in_any_order = 0;
        for (const CatCTup *label : std::span(labels->members, labels->n_members)) {
            const auto *form = reinterpret_cast<Form_pg_enum>(GETSTRUCT(&label->tuple));
            in_any_order += core::hash_bytes(NameStr(form->enumlabel), form->oid);
        }
        ReleaseSysCacheList(labels);
        digest.add(in_any_order);
    }
}

} // namespace

uint64 fingerprint(const Circuit &circuit) {
    core::Digest digest;
    pg::each_node(circuit.query, [&](Node *node, int) {
        if (const auto *entry = reinterpret_cast<RangeTblEntry *>(node); IsA(node, RangeTblEntry) && entry->relid) {
            add_relation(digest, entry->relid);
            digest.add(nodeToString(entry->securityQuals));
        }
        if (names_current_role(node))
            digest.add(GetUserNameFromId(GetUserId(), false));
        any_function_of(node, add_function, &digest);
    });

    bool with_names = prints_names(circuit.query);
    for (Oid type : types_in(circuit.query))
        add_type(digest, type, with_names);

    for (const Source &source : circuit.sources) {
        digest.add(source.table);
        digest.add(source.with_children);
        for (int column : pg::members(source.columns))
            digest.add(column);
    }
    for (const Stage *stage : circuit.stages) {
        digest.add(static_cast<uint64>(stage->kind));
        digest.add(stage->recompute.is_polled);
        digest.add(stage->keyed.top.has_value());
        for (const pg::ColumnType &column : stage->columns)
            digest.add(core::bytes_of(column));
        for (const Accumulator &accumulator : stage->fold.accumulators)
            digest.add(core::bytes_of(accumulator));
    }
    return digest.value();
}

} // namespace trickle::plan
