#include "feed/siblings.hpp"

#include "feed/subscribe.hpp"
#include "pg/ddl.hpp"
#include "pg/inheritance.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
}

namespace trickle::feed {

namespace {

bool can_capture_now(Oid table) {
    if (!CheckRelationOidLockedByMe(table, AccessExclusiveLock, false))
        return false;
    Relation relation = table_open(table, NoLock);
    bool is_plain = relation->rd_rel->relam == HEAP_TABLE_AM_OID && !RelationUsesLocalBuffers(relation);
    table_close(relation, NoLock);
    return is_plain;
}

void extend(const Subscription &model, const pg::Vector<Oid> &tables, Method method) {
    pg::Vector<Interest> interests;
    for (Oid table : tables) {
        if (find_subscription(model.consumer, table))
            continue;
        if (!can_capture_now(table))
            return;
        Bitmapset *columns = nullptr;
        for (int column : pg::members(model.columns))
            if (const char *name = get_attname(model.source, static_cast<AttrNumber>(column), true))
                columns = bms_add_member(columns, get_attnum(table, name));
        interests.push_back({table, bms_del_member(columns, InvalidAttrNumber), method});
    }
    if (!interests.empty())
        subscribe(model.consumer, interests.span());
}

} // namespace

void extend_subscriptions(Oid relation) {
    check_stack_depth();
    for (Oid parent : pg::parents_of(relation))
        extend_subscriptions(parent);
    pg::Vector<Oid> tables;
    for (Oid table : pg::oids(find_all_inheritors(relation, NoLock, nullptr)))
        if (get_rel_relkind(table) == RELKIND_RELATION)
            tables.push_back(table);
    // The oldest is the least likely to be new.
    std::ranges::sort(tables);
    const Oid *model = std::ranges::find_if(tables, [](Oid table) { return find_source(table).has_value(); });
    for (const Subscription &subscription :
         model == tables.end() ? pg::Vector<Subscription>() : subscriptions_to(*model))
        if (!subscription.ordered_since)
            extend(subscription, tables, method_for_new(tables.span()));
}

} // namespace trickle::feed
