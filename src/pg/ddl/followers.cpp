// A swap is followed as soon as the name is taken. If that fails, later commands may yet mend what is amiss, as a GRANT
// does. So the failure is raised only at the commit, or when the old relation is dropped.
#include "pg/ddl/followers.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/dependants.hpp"
#include "pg/ddl/events.hpp"
#include "pg/fence.hpp"
#include "pg/session/roles.hpp"

extern "C" {
#include "catalog/pg_inherits.h"
#include "catalog/pg_rewrite.h"
#include "commands/view.h"
#include "rewrite/rewriteSupport.h"
}

namespace trickle::pg {

namespace {

struct User : Aside {
    SubTransactionId settled_in = InvalidSubTransactionId;

    bool is_open() const { return settled_in == InvalidSubTransactionId; }
};

/// A name that a relation has given up in this transaction.
struct Vacancy {
    const char *schema;
    const char *name;
    Oid relation;
    /// As of then.
    Vector<User> users;
    SubTransactionId noted_in;

    bool is_open() const { return std::ranges::any_of(users, &User::is_open); }
    /// Invalid while the name stands for nothing else that a query could read.
    Oid taker() const {
        Oid found = get_relname_relid(name, get_namespace_oid(schema, true));
        return found != relation && OidIsValid(get_rel_type_id(found)) ? found : InvalidOid;
    }
};

struct Retyping {
    const Node *statement;
    Vector<Aside> users;
    SubTransactionId noted_in;
};

Vector<const Follower *> followers;
// These are in the transaction's memory.
Vector<Vacancy> vacancies;
/// Those that count if they have a vacant name. One that was created under it counts only when the old one is dropped.
Vector<Oid> successors;
Vector<Retyping> retypings;
ErrorData *refusal = nullptr;

void follow_or_refuse(const Aside &user, Swaps swaps) {
    ErrorData *error = attempt_on_data([&] { user.follower->follow(user.object, {swaps, user.words, user.text}); });
    if (error == nullptr)
        return;
    const char *object = psprintf("%s \"%s\"", user.follower->kind, user.follower->name_of(user.object));
    if (swaps.empty())
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("cannot change a column that %s uses: %s", object, error->message),
                errhint("First give it a definition that suits the column before and after, or drop it."));
    bool is_denied = error->sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE;
    ereport(ERROR, errcode(is_denied ? error->sqlerrcode : ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("%s cannot follow the name \"%s\" to its new relation: %s", object, get_rel_name(swaps[0].to),
                   error->message),
            errhint("%s", is_denied && error->hint
                              ? error->hint
                              : "Make the new relation fit within the transaction, or first change or drop that."));
}

Aside prepared(const Follower *follower, Oid object) {
    return {follower, object, follower->prepare ? follower->prepare(object) : nullptr};
}

void note_vacancy(Oid relation) {
    Vacancy vacancy = {.relation = relation, .noted_in = GetCurrentSubTransactionId()};
    auto kept = [](const char *text) { return text ? MemoryContextStrdup(TopTransactionContext, text) : nullptr; };
    for (const Follower *follower : followers)
        for (Oid object : follower->users_of(relation)) {
            const char *words = kept(prepared(follower, object).words);
            in_context(TopTransactionContext, [&] { vacancy.users.push_back({{follower, object, words}}); });
        }
    if (!vacancies.empty())
        in_context(TopTransactionContext, [&] { successors.push_back(relation); });
    if (vacancy.users.empty())
        return;
    vacancy.schema = kept(get_namespace_name(get_rel_namespace(relation)));
    vacancy.name = kept(get_rel_name(relation));
    in_context(TopTransactionContext, [&] { vacancies.push_back(vacancy); });
}

void note_vacancies(Node *statement) {
    const auto *rename = IsA(statement, RenameStmt) ? castNode(RenameStmt, statement) : nullptr;
    const RangeVar *name = rename && !rename->subname ? rename->relation
                           : IsA(statement, AlterObjectSchemaStmt)
                               ? castNode(AlterObjectSchemaStmt, statement)->relation
                               : nullptr;
    if (Oid relation = name ? owned_relation(name) : InvalidOid; OidIsValid(relation))
        note_vacancy(relation);
    if (Oid schema = rename && rename->renameType == OBJECT_SCHEMA ? get_namespace_oid(rename->subname, true) : 0;
        OidIsValid(schema) && owns(NamespaceRelationId, schema))
        std::ranges::for_each(dependants_of({NamespaceRelationId, schema, 0}, RelationRelationId), note_vacancy);
}

/// Of the names that a relation has had, the first that is taken counts.
Vector<Vacancy> taken_names() {
    Vector<Vacancy> taken;
    for (const Vacancy &vacancy : vacancies)
        if (vacancy.is_open() && exists(vacancy.relation) && successors.contains(vacancy.taker()) &&
            std::ranges::count(taken, vacancy.relation, &Vacancy::relation) == 0)
            taken.push_back(vacancy);
    return taken;
}

/// An object follows all its relations at once, since it may suit the new ones only together.
void settle_object(const Vector<Vacancy> &taken, const Follower *follower, Oid object) {
    auto is_due = [&](const User &user) {
        return user.is_open() && user.follower == follower && user.object == object;
    };
    Aside whole = {follower, object};
    Vector<Swap> swaps;
    for (const Vacancy &vacancy : taken)
        // It may have been given another definition since.
        if (const User *user = std::ranges::find_if(vacancy.users, is_due);
            user != vacancy.users.end() && follower->users_of(vacancy.relation).contains(object)) {
            swaps.push_back({vacancy.relation, vacancy.taker()});
            whole.words = whole.words ? whole.words : user->words;
        }
    if (!swaps.empty())
        follow_or_refuse(whole, swaps.span());
    for (const Vacancy &vacancy : vacancies)
        for (User &user : vacancy.users)
            if (is_due(user) && std::ranges::count(taken, vacancy.relation, &Vacancy::relation) > 0)
                user.settled_in = GetCurrentSubTransactionId();
}

/// Returns the first refusal. The objects that can follow do so all the same.
ErrorData *settle(const Vector<Vacancy> &taken) {
    ErrorData *first = nullptr;
    for (const Follower *follower : followers) {
        Vector<Oid> objects;
        for (const Vacancy &vacancy : taken)
            for (const User &user : vacancy.users)
                if (user.follower == follower && user.is_open())
                    objects.push_back(user.object);
        objects.sort_distinct();
        for (Oid object : objects)
            if (ErrorData *error = attempt_on_data([&] { settle_object(taken, follower, object); }); !first)
                first = error;
    }
    return first;
}

void try_to_settle(const Vector<Vacancy> &taken) {
    if (taken.empty() || is_running_own_sql() || InSecurityRestrictedOperation())
        return;
    ErrorData *error = settle(taken);
    refusal = error ? in_context(TopTransactionContext,
                                 [&] {
                                     return make<ErrorData>(ErrorData{.elevel = ERROR,
                                                                      .sqlerrcode = error->sqlerrcode,
                                                                      .message = pstrdup(error->message),
                                                                      .hint = pstrdup(error->hint)});
                                 })
                    : nullptr;
}

/// Where two tables exchange their names, a query of both must not be left with one of them twice.
void settle_unless_half_way(Node *) {
    Vector<Vacancy> taken = taken_names();
    for (const Vacancy &vacancy : taken)
        for (const Vacancy &other : vacancies)
            if (other.is_open() && other.relation == vacancy.taker() &&
                std::ranges::count(taken, other.relation, &Vacancy::relation) == 0)
                return;
    try_to_settle(taken);
}

bool drops(const DropStmt *statement, Oid relation) {
    return std::ranges::any_of(each<Node>(statement->objects), [&](Node *name) {
        switch (statement->removeType) {
        case OBJECT_SCHEMA:
            return get_namespace_oid(strVal(name), true) == get_rel_namespace(relation);
        case OBJECT_TABLE:
        case OBJECT_VIEW:
        case OBJECT_MATVIEW:
        case OBJECT_FOREIGN_TABLE:
            return RangeVarGetRelid(makeRangeVarFromNameList(castNode(List, name)), NoLock, true) == relation;
        default:
            return false;
        }
    });
}

void settle_before_drop(Node *statement) {
    for (const Vacancy &vacancy : vacancies)
        if (IsA(statement, DropStmt) && OidIsValid(vacancy.taker()) &&
            drops(castNode(DropStmt, statement), vacancy.relation))
            in_context(TopTransactionContext, [&] { successors.push_back(vacancy.taker()); });
    if (IsA(statement, DropStmt) || IsA(statement, DropOwnedStmt))
        try_to_settle(taken_names());
}

void refuse_to_drop_unsettled(Node *) {
    for (const Vacancy &vacancy : vacancies)
        if (refusal && vacancy.is_open() && !exists(vacancy.relation) && OidIsValid(vacancy.taker()))
            ThrowErrorData(refusal);
}

void end_transaction(XactEvent event, void *) {
    if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE) {
        vacancies = {};
        successors = {};
        retypings = {};
        refusal = nullptr;
    } else if (!vacancies.empty() && is_usable()) {
        PushActiveSnapshot(GetTransactionSnapshot());
        if (ErrorData *error = settle(taken_names()))
            ReThrowError(error);
        PopActiveSnapshot();
    }
}

void end_subtransaction(SubXactEvent event, SubTransactionId ended, SubTransactionId, void *) {
    if (event != SUBXACT_EVENT_ABORT_SUB)
        return;
    vacancies.keep_if([&](const Vacancy &vacancy) { return vacancy.noted_in < ended; });
    retypings.keep_if([&](const Retyping &retyping) { return retyping.noted_in < ended; });
    for (const Vacancy &vacancy : vacancies)
        for (User &user : vacancy.users)
            if (user.settled_in >= ended)
                user.settled_in = InvalidSubTransactionId;
}

void add_users(Vector<Aside> &asides, std::span<const Follower *const> kinds, Oid relation, AttrNumber column) {
    for (const Follower *follower : kinds) {
        if (follower->holder_of == nullptr)
            continue;
        for (Oid object : follower->users_of(relation)) {
            ObjectAddress holder = follower->holder_of(object);
            if (!dependants_of({RelationRelationId, relation, column}, holder.classId).contains(holder.objectId))
                continue;
            Aside &aside = asides.push_back(prepared(follower, object));
            aside.text = portable_text(follower->query_of(object));
            deleteDependencyRecordsFor(holder.classId, holder.objectId, true);
            CommandCounterIncrement();
        }
    }
}

void before_retyping(Node *statement) {
    Oid relation = has_command(statement, {AT_AlterColumnType})
                       ? owned_relation(castNode(AlterTableStmt, statement)->relation)
                       : InvalidOid;
    if (!OidIsValid(relation))
        return;
    // As the command is about to, so that no object comes or changes meanwhile.
    LockRelationOid(relation, AccessExclusiveLock);
    in_context(TopTransactionContext, [&] {
        Vector<Aside> users;
        for (const AlterTableCmd *command : each<AlterTableCmd>(castNode(AlterTableStmt, statement)->cmds))
            for (Oid member : oids(command->subtype == AT_AlterColumnType
                                       ? find_all_inheritors(relation, AccessExclusiveLock, nullptr)
                                       : NIL))
                if (AttrNumber column = get_attnum(member, command->name); column > 0)
                    add_users(users, followers.span(), member, column);
        if (!users.empty())
            retypings.push_back({statement, users, GetCurrentSubTransactionId()});
    });
}

void after_retyping(Node *statement) {
    if (retypings.empty() || retypings.back().statement != statement)
        return;
    Vector<Aside> users = retypings.back().users;
    retypings.truncate(retypings.size() - 1);
    take_users_back(users);
}

const Query *query_of_view(Oid view) {
    Relation relation = table_open(view, AccessShareLock);
    const Query *query = copy(get_view_query(relation));
    table_close(relation, NoLock);
    return query;
}

void follow_with_view(Oid view, const Migration &migration) {
    if (!exists(view) || std::ranges::any_of(migration.swaps, [&](Swap swap) { return is_built_on(swap.to, view); }))
        return;
    run_as(owner_of(view), [&] {
        set_locally("search_path", "pg_catalog, pg_temp");
        const char *text = migration.text ? migration.text : portable_text(query_of_view(view));
        StoreViewQuery(view, analyze_portable(text, migration.swaps), true);
    });
    CommandCounterIncrement();
}

} // namespace

const Follower view_follower = {
    .kind = "view",
    .users_of =
        [](Oid relation) {
            Vector<Oid> views = readers_of(relation, ViewSelectRuleName);
            views.keep_if([](Oid view) { return get_rel_relkind(view) == RELKIND_VIEW; });
            return views;
        },
    .name_of = [](Oid view) -> const char * { return get_rel_name(view); },
    .follow = follow_with_view,
    .holder_of =
        [](Oid view) {
            return ObjectAddress{RewriteRelationId, get_rewrite_oid(view, ViewSelectRuleName, false), 0};
        },
    .query_of = query_of_view};

void add_follower(const Follower &follower) {
    // Ahead of the handlers of later layers, whose queries may be made from these objects.
    if (followers.empty())
        on_ddl(Event::End, {CMDTAG_ALTER_TABLE, CMDTAG_ALTER_FOREIGN_TABLE}, after_retyping);
    in_context(TopMemoryContext, [&] { followers.push_back(&follower); });
}

void install_followers() {
    on_ddl(Event::Start,
           {CMDTAG_ALTER_TABLE, CMDTAG_ALTER_VIEW, CMDTAG_ALTER_MATERIALIZED_VIEW, CMDTAG_ALTER_FOREIGN_TABLE,
            CMDTAG_ALTER_SCHEMA},
           note_vacancies);
    on_ddl(Event::Start, {CMDTAG_ALTER_TABLE, CMDTAG_ALTER_FOREIGN_TABLE}, before_retyping);
    on_ddl(Event::Start, {}, settle_before_drop);
    on_ddl(Event::Drop, {}, refuse_to_drop_unsettled);
    on_ddl(Event::End, {}, settle_unless_half_way);
    RegisterXactCallback(end_transaction, nullptr);
    RegisterSubXactCallback(end_subtransaction, nullptr);
}

Vector<Aside> set_users_aside(Oid table, const Bitmapset *columns) {
    Vector<const Follower *> kinds = followers.copy();
    kinds.push_back(&view_follower);
    Vector<Aside> asides;
    for (int column : members(columns))
        add_users(asides, kinds.span(), table, static_cast<AttrNumber>(column));
    return asides;
}

void take_users_back(const Vector<Aside> &asides) {
    Vector<Aside> by_layer = asides.copy();
    std::ranges::sort(by_layer, {},
                      [](const Aside &aside) { return std::pair(followers.index_of(aside.follower), aside.object); });
    for (const Aside &aside : by_layer)
        follow_or_refuse(aside, {});
}

} // namespace trickle::pg
