#include "pg/inheritance.hpp"

#include "pg/catalog.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::pg {

Vector<Oid> parents_of(Oid relation) {
    Vector<Oid> parents;
    each_system_row(InheritsRelationId, InheritsRelidSeqnoIndexId, Anum_pg_inherits_inhrelid, relation, nullptr,
                    [&](HeapTuple row) { parents.push_back(form_of<FormData_pg_inherits>(row).inhparent); });
    return parents;
}

Vector<Oid> ancestors_of(Oid relation) {
    Vector<Oid> ancestors = parents_of(relation);
    for (int i = 0; i < ancestors.size(); i++)
        for (Oid parent : parents_of(ancestors[i]))
            ancestors.intern(parent);
    return ancestors;
}

Vector<Oid> children_of(Oid relation, Snapshot snapshot) {
    Vector<Oid> children;
    each_system_row(InheritsRelationId, InheritsParentIndexId, Anum_pg_inherits_inhparent, relation, snapshot,
                    [&](HeapTuple row) {
                        if (const auto &child = form_of<FormData_pg_inherits>(row); !child.inhdetachpending)
                            children.push_back(child.inhrelid);
                    });
    std::ranges::sort(children);
    return children;
}

} // namespace trickle::pg
