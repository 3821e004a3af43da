#include "relay/streams/upgrade.hpp"

#include "feed/capture/capture.hpp"
#include "pg/ddl/version.hpp"
#include "relay/streams/stream.hpp"

namespace trickle::relay {

namespace {

ExecutorStart_hook_type next_upgrade_hook = nullptr;

void restore_triggers(const Stream &stream) {
    if (Progress progress = get_progress(stream.view); progress.head == 0 || !progress.identity.difference().cluster)
        return;
    for (const feed::Subscription &subscription : feed::subscriptions_of(stream.view))
        if (std::optional<feed::Source> source = feed::find_source(subscription.source);
            source && source->method == feed::Method::Trigger && pg::exists(source->relation) &&
            feed::capture_trigger_stamp(source->relation, nullptr) == 0)
            feed::add_capture_triggers(*source, source->proof);
}

void on_upgrade_query(QueryDesc *query, int flags) {
    if (query->sourceText && strstr(query->sourceText, "pg_available_extensions") && pg::is_usable()) {
        PushCopiedSnapshot(GetActiveSnapshot());
        std::ranges::for_each(all_streams(), restore_triggers);
        PopActiveSnapshot();
    }
    (next_upgrade_hook ? next_upgrade_hook : standard_ExecutorStart)(query, flags);
}

} // namespace

void install_upgrade_hook() {
    if (IsBinaryUpgrade)
        next_upgrade_hook = std::exchange(ExecutorStart_hook, on_upgrade_query);
}

} // namespace trickle::relay
