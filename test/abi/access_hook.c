/* A library that joins the chain of object access hooks when its function is first called. */
#include "postgres.h"

#include "catalog/objectaccess.h"
#include "fmgr.h"

PG_MODULE_MAGIC;

static object_access_hook_type next_hook;

static void pass_on(ObjectAccessType access, Oid catalog, Oid object, int part, void *more) {
    if (next_hook)
        next_hook(access, catalog, object, part, more);
}

PG_FUNCTION_INFO_V1(join_chain);
Datum join_chain(PG_FUNCTION_ARGS) {
    if (object_access_hook != pass_on) {
        next_hook = object_access_hook;
        object_access_hook = pass_on;
    }
    PG_RETURN_DATUM(PG_GETARG_DATUM(0));
}
