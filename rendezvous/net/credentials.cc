#include "rendezvous/net/credentials.h"

#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>

#include <cerrno>
#include <memory>

#include "system/error.h"
#include "system/fd.h"
#include "system/text.h"
#include "system/whole_file.h"

namespace pplaunch {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHeading = "# pplaunch credentials, format ";
constexpr int kFormat = 1;

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;
using Key = Owned<EVP_PKEY>;
using Certificate = Owned<X509>;

void require(bool worked) {
  if (worked) return;
  char reason[256] = {};
  ::ERR_error_string_n(::ERR_get_error(), reason, sizeof reason);
  throw Error(concat("OpenSSL could not make credentials: ", reason), kExitFailure);
}

Owned<BIO> reader(const std::string& text) {
  return {::BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), ::BIO_free_all};
}

template <typename Write>
std::string written_by(Write write) {
  const Owned<BIO> memory(::BIO_new(::BIO_s_mem()), ::BIO_free_all);
  require(memory && write(memory.get()) == 1);
  char* data = nullptr;
  const long size = BIO_get_mem_data(memory.get(), &data);
  return {data, static_cast<std::size_t>(size)};
}

Credentials as_pem(const Key& key, const Certificate& certificate) {
  return {.private_key = written_by([&](BIO* out) {
            return ::PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr,
                                              nullptr);
          }),
          .certificate =
              written_by([&](BIO* out) { return ::PEM_write_bio_X509(out, certificate.get()); })};
}

Credentials generate() {
  const Key key(EVP_EC_gen("P-256"), ::EVP_PKEY_free);
  const Certificate certificate(::X509_new(), ::X509_free);
  X509* made = certificate.get();
  require(key && certificate && ::X509_set_version(made, X509_VERSION_3) == 1 &&
          ::ASN1_INTEGER_set(::X509_get_serialNumber(made), 1) == 1);
  // Valid at all times: nodes' clocks differ, and an expiry would only end a job for nothing.
  require(::ASN1_TIME_set_string_X509(::X509_getm_notBefore(made), "19700101000000Z") == 1 &&
          ::ASN1_TIME_set_string_X509(::X509_getm_notAfter(made), "99991231235959Z") == 1);
  X509_NAME* name = ::X509_get_subject_name(made);
  require(::X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                       reinterpret_cast<const unsigned char*>(kCertifiedName), -1,
                                       -1, 0) == 1 &&
          ::X509_set_issuer_name(made, name) == 1 && ::X509_set_pubkey(made, key.get()) == 1);
  const Owned<X509_EXTENSION> other_name(
      ::X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name,
                            concat("DNS:", kCertifiedName).c_str()),
      ::X509_EXTENSION_free);
  require(other_name && ::X509_add_ext(made, other_name.get(), -1) == 1 &&
          ::X509_sign(made, key.get(), ::EVP_sha256()) > 0);
  return as_pem(key, certificate);
}

}  // namespace

Credentials read_credentials(const fs::path& path) {
  const std::string& name = path.native();
  struct stat status{};
  const auto text = ::stat(name.c_str(), &status) == 0 ? read_file(name) : std::nullopt;
  if (!text) {
    const int error = errno;
    throw Error(concat("cannot read the credentials ", name, ": ", error_text(error),
                       ". `pplaunch keygen` makes them, and every node needs the same file."));
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    throw Error(concat("others can get at the credentials ", name, ". Run: chmod 600 ", name));
  }
  if (text->starts_with(kHeading)) {
    const std::string_view format = trim(split(*text, '\n').front().substr(kHeading.size()));
    if (to_number<int>(format) > kFormat) {
      throw Error(concat("the credentials ", name, " have format ", format,
                         ", and this pplaunch reads format ", kFormat, ". Upgrade it."));
    }
  }
  char no_passphrase[] = "";  // Or OpenSSL would ask the terminal for one.
  const Key key(::PEM_read_bio_PrivateKey(reader(*text).get(), nullptr, nullptr, no_passphrase),
                ::EVP_PKEY_free);
  const Certificate certificate(
      ::PEM_read_bio_X509(reader(*text).get(), nullptr, nullptr, no_passphrase), ::X509_free);
  if (!key || !certificate || ::X509_check_private_key(certificate.get(), key.get()) != 1 ||
      ::X509_verify(certificate.get(), key.get()) != 1 ||
      ::X509_check_host(certificate.get(), kCertifiedName, 0, 0, nullptr) != 1) {
    throw Error(concat(name, " is damaged, or is not from `pplaunch keygen`. Copy it again from ",
                       "another node, or make new credentials with `pplaunch keygen --force`."));
  }
  Credentials credentials = as_pem(key, certificate);
  credentials.path = name;
  return credentials;
}

void write_new_credentials(const fs::path& path, bool replace) {
  const Credentials made = generate();
  const std::string text =
      concat(kHeading, kFormat, "\n# Whoever has this file can join your jobs.\n", made.private_key,
             made.certificate);
  std::error_code ignored;  // The next step says the same.
  fs::create_directories(path.parent_path(), ignored);
  const int error = write_whole_file(path, text, {.mode = S_IRUSR | S_IWUSR, .replace = replace});
  if (error == EEXIST) {
    throw Error(concat(path.native(),
                       " exists. --force replaces it, and every node then needs the ", "new one."));
  }
  if (error != 0) {
    throw Error(concat("cannot write ", path.native(), ": ", error_text(error),
                       ". Name another file with --credentials."));
  }
}

}  // namespace pplaunch
