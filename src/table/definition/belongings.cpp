#include "table/definition/belongings.hpp"

#include "engine/storage/arrangement.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/dependants.hpp"
#include "pg/ddl/files.hpp"
#include "pg/fence.hpp"
#include "table/definition/rule.hpp"
#include "table/definition/sources.hpp"

extern "C" {
#include "catalog/pg_constraint.h"
#include "utils/ruleutils.h"
}

namespace trickle::table {

namespace {

/// Null if it does not go with any of the columns, or is ours to add again.
const char *statement_for_index(Oid table, Oid index, const Bitmapset *columns) {
    Oid constraint = get_index_constraint(index);
    auto goes = [&](int column) {
        return OidIsValid(constraint)
                   ? pg::dependants_of({RelationRelationId, table, column}, ConstraintRelationId).contains(constraint)
                   : pg::dependants_of({RelationRelationId, table, column}, RelationRelationId).contains(index);
    };
    if (std::ranges::none_of(pg::members(columns), goes) || engine::hash_indexes(table).contains(index) ||
        pg::form_of<FormData_pg_index>(SearchSysCacheCopy1(INDEXRELID, index)).indisprimary)
        return nullptr;
    return OidIsValid(constraint) ? pg_get_constraintdef_command(constraint) : pg_get_indexdef_string(index);
}

void add_grants(pg::Vector<const char *> &statements, Oid table, AttrNumber column) {
    bool is_null;
    Datum stored = SysCacheGetAttr(ATTNUM, SearchSysCacheCopyAttNum(table, column), Anum_pg_attribute_attacl, &is_null);
    const Acl *grants = is_null ? nullptr : DatumGetAclP(stored);
    for (const AclItem &grant : grants ? std::span(ACL_DAT(grants), ACL_NUM(grants)) : std::span<AclItem>())
        for (auto [privilege, name] :
             {std::pair<AclMode, const char *>{ACL_SELECT, "SELECT"}, {ACL_REFERENCES, "REFERENCES"}})
            if (ACLITEM_GET_PRIVS(grant) & privilege)
                statements.push_back(
                    psprintf("GRANT %s (%s) ON %s TO %s%s", name, quote_identifier(get_attname(table, column, false)),
                             pg::qualified_name(table),
                             OidIsValid(grant.ai_grantee) ? quote_identifier(GetUserNameFromId(grant.ai_grantee, false))
                                                          : "PUBLIC",
                             ACLITEM_GET_GOPTIONS(grant) & privilege ? " WITH GRANT OPTION" : ""));
}

} // namespace

Belongings set_belongings_aside(Oid table, const Bitmapset *columns) {
    if (bms_is_empty(columns))
        return {};
    LockRelationOid(table, AccessExclusiveLock);
    Belongings belongings = {.users = pg::set_users_aside(table, columns)};
    for (Oid index : pg::indexes_of(table))
        if (const char *statement = statement_for_index(table, index, columns))
            belongings.statements.push_back(statement);
    for (int column : pg::members(columns)) {
        add_grants(belongings.statements, table, static_cast<AttrNumber>(column));
        for (Oid reader : tables_using(table, static_cast<AttrNumber>(column))) {
            set_query_aside(reader, true);
            belongings.has_readers = true;
        }
    }
    return belongings;
}

void take_belongings_back(const Belongings &belongings) {
    for (const char *statement : belongings.statements)
        if (ErrorData *error = pg::attempt([&] { pg::run_sql("%s", statement); });
            error && error->sqlerrcode != ERRCODE_UNDEFINED_COLUMN)
            ReThrowError(error);
    pg::take_users_back(belongings.users);
    if (belongings.has_readers)
        take_queries_back();
}

} // namespace trickle::table
