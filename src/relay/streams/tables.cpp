#include "relay/streams/tables.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/trees/nodes.hpp"
#include "pg/session/roles.hpp"
#include "plan/dependencies/relations.hpp"
#include "relay/control.hpp"
#include "table/definition/definition.hpp"

extern "C" {
#include "catalog/pg_publication.h"
#include "catalog/pg_publication_rel.h"
#include "utils/catcache.h"
#include "utils/rls.h"
}

namespace trickle::relay {

namespace {

bool is_private(Oid schema) {
    return schema == control_schema() || schema == pg::store_schema_oid();
}

void refuse_publication(const char *name, const char *problem, const char *hint) {
    ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
            errmsg("a stream cannot follow publication \"%s\": %s", name, problem), errhint("%s", hint));
}

Bitmapset *published_columns(const Publication &publication, Oid table) {
    HeapTuple entry = SearchSysCacheCopy2(PUBLICATIONRELMAP, table, publication.oid);
    if (entry == nullptr)
        return nullptr;
    if (!heap_attisnull(entry, Anum_pg_publication_rel_prqual, nullptr))
        refuse_publication(publication.name, "it has a row filter", "Filter the rows in a stream table instead.");
    bool is_null;
    Datum list = SysCacheGetAttr(PUBLICATIONRELMAP, entry, Anum_pg_publication_rel_prattrs, &is_null);
    return is_null ? nullptr : pg::int2_array_members(list);
}

pg::Vector<Root> published_roots(const char *name) {
    // A commit shows in snapshots, and wakes the relay, before the caches hear of it. No lock closes that gap here.
    InvalidateCatalogSnapshot();
    for (Oid catalog : {PublicationRelationId, PublicationRelRelationId})
        CatalogCacheFlushCatalog(catalog);
    const Publication &publication = *GetPublicationByName(name, false);
    if (const PublicationActions &has = publication.pubactions;
        !has.pubinsert || !has.pubupdate || !has.pubdelete || !has.pubtruncate)
        refuse_publication(name, "it leaves out some kinds of change", "Let it publish all four.");
    pg::Vector<Oid> tables =
        pg::oids(list_concat_unique_oid(GetPublicationRelations(publication.oid, PUBLICATION_PART_ROOT),
                                        GetAllSchemaPublicationRelations(publication.oid, PUBLICATION_PART_ROOT)));
    if (publication.alltables || std::ranges::any_of(pg::oids(GetPublicationSchemas(publication.oid)), is_private) ||
        std::ranges::any_of(tables, is_private, get_rel_namespace))
        refuse_publication(name, "it contains the extension's own tables",
                           "Use one that names your tables or schemas.");

    pg::Vector<Root> roots;
    for (Oid table : tables)
        if (std::ranges::none_of(pg::ancestors_of(table), [&](Oid ancestor) { return tables.contains(ancestor); }))
            roots.push_back({table, published_columns(publication, table)});
    return roots;
}

} // namespace

pg::Vector<Root> roots_of(const Stream &stream) {
    pg::Vector<Root> roots = stream.publication ? published_roots(stream.publication) : pg::Vector<Root>();
    for (Oid table : stream.tables)
        roots.push_back({table});
    std::ranges::sort(roots, {}, &Root::table);
    return roots;
}

void require_readable(Oid stream, Oid table) {
    Oid owner = pg::owner_of(stream);
    bool is_missing = false;
    if (pg_class_aclcheck_ext(table, owner, ACL_SELECT, &is_missing) != ACLCHECK_OK && !is_missing)
        ereport(
            ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
            errmsg("permission denied for table \"%s\" of stream \"%s\"", get_rel_name(table), get_rel_name(stream)),
            errhint("Grant SELECT on it to the stream's owner."));
    if (!is_missing && check_enable_rls(table, owner, true) == RLS_ENABLED)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("row security on table \"%s\" applies to the owner of stream \"%s\"", get_rel_name(table),
                       get_rel_name(stream)),
                errhint("Stream a stream table that selects from it: that has only the rows that its owner may see."));
}

void require_capturable(Oid leaf) {
    const char *obstacle = is_private(get_rel_namespace(leaf)) ? psprintf("private table \"%s\"", get_rel_name(leaf))
                                                               : plan::capture_obstacle(leaf);
    if (obstacle)
        ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("a stream cannot have the changes of %s", obstacle),
                errhint("Name ordinary tables, partitioned tables or stream tables."));
}

void require_may_capture(Oid stream, Oid root) {
    if (!table::find_definition(root) && pg_class_aclcheck(root, pg::owner_of(stream), ACL_TRIGGER) != ACLCHECK_OK)
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
                errmsg("permission denied to capture the changes of table \"%s\"", get_rel_name(root)),
                errhint("Grant TRIGGER on it to the stream's owner."));
}

} // namespace trickle::relay
