// Keeps streams whole through pg_upgrade, which carries their buffers but not the triggers that fill them.
//
// Its last step starts the new server, and asks each database which extensions can be updated. The triggers are put
// back then, before anyone can write. Only the catalogs change, since all other files may be shared with the old
// cluster.
#pragma once

namespace trickle::relay {

void install_upgrade_hook();

} // namespace trickle::relay
