# The add-ons: the destinations and the HTTP server. Each is a module of its own, built where the compiler finds its
# library's headers. NAME_SHARES is a folder whose code it has in common with another.
ALL_ADDONS = postgres redis nats opensearch webhook kafka http
postgres_HEADERS = libpq-fe.h openssl/x509.h
postgres_LIBRARIES = -lpq -lcrypto
redis_HEADERS = hiredis/hiredis.h openssl/ssl.h
redis_LIBRARIES = -lhiredis -lssl -lcrypto
nats_HEADERS = nats/nats.h rapidjson/rapidjson.h
nats_LIBRARIES = -lnats
opensearch_HEADERS = curl/curl.h rapidjson/rapidjson.h
opensearch_LIBRARIES = -lcurl
opensearch_SHARES = src/destinations/curl
webhook_HEADERS = curl/curl.h openssl/hmac.h
webhook_LIBRARIES = -lcurl -lcrypto
webhook_SHARES = src/destinations/curl
kafka_HEADERS = librdkafka/rdkafka.h openssl/bn.h
kafka_LIBRARIES = -lrdkafka -lcrypto
http_HEADERS = microhttpd.h sys/epoll.h wslay/wslay.h rapidjson/rapidjson.h openssl/core_names.h cjose/cjose.h
http_LIBRARIES = -lmicrohttpd -lwslay -lcjose -lcrypto

define addon_files
$(1)_FOLDER = $(if $(filter http,$(1)),src/control/http,src/destinations/$(1))
$(1)_SOURCES = $$(sort $$(wildcard $(ROOT)/src/destinations/$(if $(filter http,$(1)),module,*).cpp \
	$(ROOT)/$$($(1)_FOLDER)/*.cpp $($(1)_SHARES:%=$(ROOT)/%/*.cpp)))
$(1)_FILES = $$(sort $$(wildcard $(ROOT)/$$($(1)_FOLDER)/trickle_$(1)* $(ROOT)/upgrade/trickle_$(1)--*.sql))
endef
$(foreach name,$(ALL_ADDONS),$(eval $(call addon_files,$(name))))
ALL_ADDON_SOURCES = $(sort $(foreach name,$(ALL_ADDONS),$($(name)_SOURCES)))

objects_of = $($(1)_FOLDER).o $($(1)_SHARES:=.o) src/destinations/module.o \
	$(if $(filter http,$(1)),,src/destinations/text.o)
if_present = $(shell $(CXX) $(CPPFLAGS) -I$(includedir) $(addprefix -include ,$($(1)_HEADERS)) -M -x c++ /dev/null \
	>/dev/null 2>&1 && echo $(1))

# To choose, give ADDONS on the command line.
ADDONS := $(foreach name,$(if $(PGXS),$(ALL_ADDONS)),$(call if_present,$(name)))
ADDON_MODULES = $(ADDONS:%=trickle_%$(DLSUFFIX))
ADDON_OBJECTS = $(sort $(foreach name,$(ADDONS),$(call objects_of,$(name))))
ADDON_FILES = $(foreach name,$(ADDONS),$($(name)_FILES))

define addon_rules
trickle_$(1)$(DLSUFFIX): $(call objects_of,$(1))
	$$(CXX) $$(CXXFLAGS) -shared -o $$@ $$^ $$(LDFLAGS) $$(LDFLAGS_SL) -L$$(libdir) $($(1)_LIBRARIES)
endef
$(foreach name,$(ADDONS),$(eval $(call addon_rules,$(name))))
$(foreach folder,$(sort $(foreach name,$(ADDONS),$($(name)_FOLDER) $($(name)_SHARES))),$(eval $(call folder_rule,$(folder))))

$(ADDON_OBJECTS): override CPPFLAGS += -I$(includedir)
# RapidJSON 1.1.0 has a mistake in a template that nothing uses, which GCC 15 would refuse.
$(ADDON_OBJECTS): override CXXFLAGS += -Wno-template-body
$(ADDON_OBJECTS): | addon-folders
-include src/destinations/*.d
src/control/http.o: $(wildcard $(ROOT)/src/control/http/web/* $(ROOT)/client/trickle-live.*)

all: $(ADDON_MODULES)
install: install-addons
uninstall: uninstall-addons
clean: clean-addons
.PHONY: addon-folders install-addons uninstall-addons clean-addons

addon-folders:
	@mkdir -p src/destinations

install-addons: $(ADDON_MODULES) installdirs installdirs-lib
ifneq ($(strip $(ADDONS)),)
	$(INSTALL_SHLIB) $(ADDON_MODULES) '$(DESTDIR)$(pkglibdir)/'
endif
ifneq ($(strip $(ADDON_FILES)),)
	$(INSTALL_DATA) $(ADDON_FILES) '$(DESTDIR)$(datadir)/extension/'
endif

uninstall-addons:
	rm -f $(addprefix '$(DESTDIR)$(pkglibdir)'/,$(ADDON_MODULES))
	rm -f $(addprefix '$(DESTDIR)$(datadir)/extension'/,$(notdir $(ADDON_FILES)))

clean-addons:
	rm -f $(ADDON_MODULES) $(ADDON_OBJECTS) $(ADDON_OBJECTS:.o=.d)
