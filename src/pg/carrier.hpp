// Carries part of a definition through a dump, where others may not read it or it changes without DDL.
//
// A rule or a view holds a constant of the type trickle.definition, and any role can read that in the catalog. So the
// constant only refers to its relation, and the type's output function describes the relation to whoever prints it,
// as it is then and as far as that role may know. A restore reads the description in as a constant of the same type.
// An event trigger then stores what it says, and puts the reference back before anyone else can see it.
#pragma once

#include "pg/nodes.hpp"

namespace trickle::pg {

/// Returns null for a relation that is not of its kind.
using Describer = const char *(*)(Oid relation, bool with_secrets);
void add_describer(Describer describer);

/// The text of a constant that refers to the relation.
const char *reference_to(Oid relation);
Node *carrier_of(Oid relation);

/// The description that a restore has read in. Null if the node is a reference, or anything else.
const char *carried_description(const Node *node);

/// Raises unless this release can read a definition in that format.
void require_known_format(int format, int latest, const char *of_what);

} // namespace trickle::pg
