#include "table/install.hpp"

#include "pg/catalog/carrier.hpp"
#include "table/arguments.hpp"
#include "table/output/consumer.hpp"
#include "table/immediate/maintenance.hpp"
#include "table/definition/rule.hpp"
#include "table/fresh/reads.hpp"
#include "table/refresh/failures.hpp"

namespace trickle::table {

namespace {

pg::Vector<feed::Report> report_table(const feed::Consumer &consumer) {
    std::optional<Definition> definition = find_definition(consumer.id);
    if (!definition || !pg::exists(consumer.id) || !may_watch(consumer.id))
        return {};
    feed::Demand demand = definition->is_suspended                     ? feed::Demand::None
                          : definition->mode == RefreshMode::Immediate ? feed::Demand::Continuous
                          : definition->is_schedulable()               ? feed::Demand::Scheduled
                                                                       : feed::Demand::OnRequest;
    return feed::report_subscriptions(consumer, demand, has_privs_of_role(GetUserId(), consumer.role()));
}

} // namespace

void install() {
    feed::methods_of(feed::ConsumerKind::StreamTable) = {report_table};
    feed::methods_of(feed::ConsumerKind::OutputDelta) = {report_output_consumer};
    pg::add_describer(describe_table);
    worker::add_kind(recording_failure);
    install_maintenance();
    install_ddl_handlers();
    install_harness_hooks();
    install_rollup_safeguards();
    install_fresh_reads();
    install_swaps();
    install_version_guards();
}

} // namespace trickle::table
